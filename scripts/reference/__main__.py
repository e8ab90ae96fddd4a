from scripts.reference.pages import FOLDER, PAGES, render

for page in PAGES:
    (FOLDER / page).write_text(render(page), encoding="utf-8")
