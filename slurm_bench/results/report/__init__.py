"""Write the report: one HTML file that opens offline, or Markdown for a pull request.

`build` collects a `model.Report` from one module for each subject, such as `verdicts`, `headlines` and `problems`. They
all read the points from one `scope.Scope`. `render` lays the model out, with `charts` for HTML and `pictures` for
Markdown.
"""
