// Draws the charts of slurm_bench/results/report/charts.py on the screen, on paper and as files, and sorts tables.
const SLIDE = {width: 1280, height: 720};
const PAPER = {width: 680, height: 360, smallHeight: 230};  // In pixels. It fits A4 and Letter.
const DASHES = {dash: "7 4", dot: "2 3", dashdot: "8 3 2 3", longdash: "13 4", longdashdot: "13 3 2 3"};
const BAND = "Pareto frontier";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// plotly reads a few tags in its texts, so they come escaped.
const escaped = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const unescaped = text => text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");

function swatch(trace) {
  const colour = trace.line?.color ?? trace.marker.color, holder = element("span", {});
  holder.innerHTML = trace.mode.includes("lines")
    ? `<svg width="30" height="10"><path d="M0 5H30" stroke="${colour}" stroke-width="${trace.line.width + 0.5}"
        stroke-dasharray="${DASHES[trace.line.dash] ?? ""}"/></svg>`
    : `<svg width="10" height="10"><circle cx="5" cy="5" r="5" fill="${colour}"/></svg>`;
  return holder;
}

// Drops each number that would be printed over another, at this size and zoom. A mark of changed settings always stays.
function thinOut(traces, size, zoom) {
  const all = axis => traces.flatMap(trace => trace[axis]);
  const [left, right] = zoom.xaxis ?? [Math.min(...all("x")), Math.max(...all("x"))];
  const [bottom, top] = zoom.yaxis ?? [0, Math.max(...all("y"))];
  const scale = {x: 0.8 * size.width / (right - left || 1), y: 0.75 * size.height / (top - bottom || 1)}, taken = [];
  for (const trace of traces.toReversed()) {
    const side = trace.textposition === "top right" ? 1 : -1;
    trace.text = trace.text.map((text, at) => {
      const [x, y] = [trace.x[at] * scale.x + 16 * side, trace.y[at] * scale.y + 11 * side];
      const isCrowded = taken.some(([u, v]) => Math.abs(u - x) < 28 && Math.abs(v - y) < 14);
      if (isCrowded && !text.endsWith("*")) return "";
      taken.push([x, y]);
      return text;
    });
  }
}

// The points of a series at these positions, with the chosen metrics on the axes.
function pointsOf(trace, positions, x, y) {
  const pick = values => positions.map(at => values[at]);
  const {meta, ...style} = trace;
  return {
    ...style,
    x: pick(meta.values[x]),
    y: pick(meta.values[y]),
    text: pick(trace.text),
    hovertext: pick(trace.hovertext),
    marker: {...trace.marker, symbol: pick(trace.marker.symbol)},
  };
}

// A series' line, and the dominated points that the line leaves out.
function lineAndRest(trace, x, y) {
  const {values} = trace.meta;
  const drawn = [...values[x].keys()].filter(at => values[x][at] !== null && values[y][at] !== null);
  const joined = trace.meta.joined[`${x} ${y}`] ?? drawn, apart = drawn.filter(at => !joined.includes(at));
  const line = pointsOf(trace, joined, x, y), rest = pointsOf(trace, apart, x, y);
  rest.marker.symbol = rest.marker.symbol.map(symbol => `${symbol}-open`);
  Object.assign(rest, {mode: "markers+text", name: `${trace.name}, dominated`, showlegend: !joined.length});
  return apart.length ? [line, rest] : [line];
}

class Board {
  constructor(id, board) {
    Object.assign(this, board, {id, hidden: new Set(), choice: {view: ""}, zooms: board.charts.map(() => ({})), tracesDrawn: 0});
    const controls = this.controls.map(control => this.control(control));
    this.legend = element("div", {className: "legend"});
    this.figures = this.charts.map((chart, at) => this.frame(chart, at));
    this.paper = element("div", {className: "on-paper"});
    const screen = element("div", {className: "on-screen"},
      element("div", {className: "controls"}, ...controls),
      this.legend,
      element("div", {className: "charts"}, ...this.figures));
    document.getElementById(id).append(screen, this.paper);
    this.drawLegend();
    this.draw();
    this.figures.forEach((figure, at) => figure.lastChild.on("plotly_relayout", () => this.keepZoom(at)));
  }

  control({name, title, options, chosen}) {
    const select = element("select", {name}, ...Object.entries(options).map(([value, text]) => new Option(text, value)));
    if (chosen) select.value = chosen;
    this.choice[name] = select.value;
    select.onchange = () => {
      this.choice[name] = select.value;
      this.zooms = this.charts.map(() => ({}));
      this.drawLegend();
      this.draw();
    };
    return select.length > 1 ? element("label", {}, title, select) : "";
  }

  frame(chart, at) {
    const save = format => element("button", {onclick: () => this.save(at, format)}, format.toUpperCase());
    return element("figure", {className: chart.small ? "small" : ""},
      element("figcaption", {}, element("b", {}), element("span", {}, save("png"), save("svg")), element("small", {})),
      element("div", {className: "chart", id: `${this.id}-chart-${at}`}));
  }

  tracesIn(view, traces = this.traces) {
    return traces.filter(trace => trace.meta?.views.includes(view) ?? true);
  }

  seriesIn(view) {
    return this.tracesIn(view).filter(trace => trace.showlegend !== false);
  }

  nameOf(template, view) {
    const words = {...this.choice, load: this.views[view].load}, fill = text => text.replace(/{(\w+)}/, (_, key) => words[key]);
    return fill(fill(template));
  }

  // A chart as the controls, the legend and the zoom have it: its title, note, traces and layout.
  compose(at, size, view = this.choice.view) {
    const chart = this.charts[at], zoom = view === this.choice.view ? this.zooms[at] : {};
    const margin = {t: 16, r: size.width < 500 ? 22 : 36, b: 50, l: size.width < 500 ? 56 : 70};
    const layout = {...structuredClone(chart.layout), showlegend: false, margin};
    const inView = this.tracesIn(view, chart.traces ?? this.traces);
    const shown = inView.filter(trace => !this.hidden.has(trace.name));
    const made = chart.x
      ? this.onAxes(chart, view, shown, layout, size, zoom)
      : {title: chart.title, data: structuredClone(shown), notes: []};
    for (const [axis, range] of Object.entries(zoom)) layout[axis] = {...layout[axis], range: [...range], autorange: false};
    for (const mark of layout.annotations ?? []) mark.font.size = Math.min(mark.font.size, size.width / 10);
    const hidden = this.seriesIn(view).filter(trace => this.hidden.has(trace.name)).length;
    const notes = [this.views[view].note, ...made.notes];
    if (hidden) notes.push(`${hidden} of ${this.seriesIn(view).length} series hidden`);
    if (Object.keys(zoom).length) notes.push("zoomed in");
    return {title: made.title, note: notes.join("; "), data: made.data, layout};
  }

  onAxes(chart, view, shown, layout, size, zoom) {
    const [x, y] = [this.nameOf(chart.x, view), this.nameOf(chart.y, view)], [across, up] = [this.names[x], this.names[y]];
    const {load, load_axis, frontiers} = this.views[view], notes = [];
    layout.xaxis = {...layout.xaxis, ...(x === load ? structuredClone(load_axis) : {}), title: {text: across.label}};
    layout.yaxis = {...layout.yaxis, title: {text: up.label}};
    const data = shown.flatMap(trace => lineAndRest(trace, x, y));
    for (const trace of data) {
      trace.hovertemplate = `%{hovertext}<br>${up.label}: %{y:,.4~r}<br>${across.label}: %{x:,.4~r}<extra></extra>`;
      if (x === load) trace.text = trace.text.map(text => text.endsWith("*") ? "*" : "");
    }
    if (x !== load) {
      thinOut(data, size, zoom);
      notes.push(`numbers give the ${this.names[load].words}, where there is room`);
    }
    if (data.length > shown.length) notes.push(DOMINATED);
    // The band is the frontier of all the series, so it goes when one is hidden.
    const band = frontiers[`${x} ${y}`];
    if (band && shown.length === this.tracesIn(view).length) {
      const line = {color: "rgba(107, 114, 128, 0.16)", width: 12};
      data.unshift({x: band.map(p => p[0]), y: band.map(p => p[1]), mode: "lines", line, name: BAND, hoverinfo: "skip"});
      notes.push(`the grey band is the ${BAND}`);
    }
    const levels = this.levels.filter(([metric]) => metric === x), line = {color: "#374151", dash: "dot", width: 1};
    layout.shapes = levels.map(([, value]) => ({type: "line", x0: value, x1: value, yref: "paper", y0: 0, y1: 1, line}));
    if (levels.length) notes.push("a dotted upright line marks a level");
    return {title: `${up.title} against ${across.words}`, data, notes};
  }

  draw() {
    this.charts.forEach((_, at) => this.drawChart(at));
  }

  drawChart(at) {
    const figure = this.figures[at], plot = figure.lastChild;
    const {title, note, data, layout} = this.compose(at, {width: plot.clientWidth, height: plot.clientHeight});
    figure.querySelector("b").textContent = title;
    figure.querySelector("small").textContent = at ? "" : note;
    // plotly never writes a text for a point that it has once drawn without one. A new uid makes it start afresh.
    for (const trace of data) trace.uid = `drawn-${this.tracesDrawn++}`;
    Plotly.react(plot, data, layout, {responsive: true, displayModeBar: false, doubleClick: "autosize"});
  }

  keepZoom(at) {
    const {layout} = this.figures[at].lastChild;
    const zoomed = ["xaxis", "yaxis"].filter(axis => layout[axis].autorange === false);
    const zoom = Object.fromEntries(zoomed.map(axis => [axis, [...layout[axis].range]]));
    if (JSON.stringify(zoom) === JSON.stringify(this.zooms[at])) return;
    this.zooms[at] = zoom;
    this.drawChart(at);
  }

  drawLegend() {
    this.legend.replaceChildren(...this.seriesIn(this.choice.view).map(trace => this.entry(trace)));
  }

  // The button stays in place when it is pressed, so that it keeps the focus.
  entry(trace) {
    const button = element("button", {}, swatch(trace), unescaped(trace.name));
    button.setAttribute("aria-pressed", !this.hidden.has(trace.name));
    button.onclick = () => {
      if (!this.hidden.delete(trace.name)) this.hidden.add(trace.name);
      button.setAttribute("aria-pressed", !this.hidden.has(trace.name));
      this.draw();
    };
    return button;
  }

  // On a slide the picture stands alone, so it has its title, notes and legend within it. It grows for a long legend.
  save(at, format) {
    const {title, note, data, layout} = this.compose(at, {width: 0.6 * SLIDE.width, height: 0.7 * SLIDE.height});
    const notes = note.match(/\S.{0,135}(?=\s|$)|\S+/g) ?? [];
    const heading = [(SIMULATED ? "SIMULATED: " : "") + escaped(title), ...notes.map(line => `<span style="font-size:15px">${escaped(line)}</span>`)];
    const names = data.filter(trace => trace.showlegend !== false).map(trace => trace.name);
    const margin = {t: 70 + 30 * notes.length, r: 50, b: 80, l: 100}, size = names.length > 16 ? 12 : 15;
    const longest = Math.max(0, ...names.map(name => name.length));
    const width = Math.max(SLIDE.width, 800 + 0.62 * size * longest);
    const height = Math.max(SLIDE.height, margin.t + margin.b + 12 + names.length * (size > 12 ? 23 : 19));
    Object.assign(layout, {
      title: {text: heading.join("<br>"), font: {size: 24}, x: 0.02, y: 1 - 36 / height, yanchor: "top"},
      font: {size: 17},
      showlegend: true,
      legend: {x: 1.03, y: 1, yanchor: "top", traceorder: "normal", font: {size}},
      margin,
    });
    const filename = title.toLowerCase().replace(/[^a-z0-9]+/g, "-");
    Plotly.downloadImage({data, layout}, {format, filename, width, height, scale: format === "png" ? 1.5 : 1});
  }

  // Paper has no controls, so it gets the charts of every workload, drawn at its own width.
  drawOnPaper() {
    this.clearPaper();
    for (const view of this.prints_every_view ? Object.keys(this.views) : [this.choice.view]) {
      this.charts.forEach((chart, at) => {
        const size = chart.small ? {width: PAPER.width / 2, height: PAPER.smallHeight} : {width: PAPER.width, height: PAPER.height};
        if (!at) size.width = PAPER.width;
        const {title, note, data, layout} = this.compose(at, size, view), plot = element("div", {className: "printed"});
        const series = this.seriesIn(view).filter(trace => !this.hidden.has(trace.name));
        const legend = element("div", {className: "legend"}, ...series.map(trace => element("span", {}, swatch(trace), unescaped(trace.name))));
        const caption = element("figcaption", {}, element("b", {}, title), element("small", {}, at ? view : note));
        const figure = element("figure", {className: size.width < PAPER.width ? "small" : ""}, caption, at ? "" : legend, plot);
        figure.style.width = `${size.width}px`;
        this.paper.append(figure);
        Plotly.newPlot(plot, data, {...layout, ...size, font: {size: 10}}, {staticPlot: true});
      });
    }
  }

  clearPaper() {
    for (const plot of this.paper.querySelectorAll(".printed")) Plotly.purge(plot);
    this.paper.replaceChildren();
  }
}

// Rows without a figure that can be trusted come last, in either direction.
function sortBy(heading) {
  const table = heading.closest("table"), up = heading.getAttribute("aria-sort") !== "ascending";
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", up ? "ascending" : "descending");
  const rows = [...table.tBodies[0].rows].map(row => {
    const cell = row.cells[heading.cellIndex], text = cell.dataset.value ?? cell.textContent;
    return {row, text, number: Number(text.replaceAll(",", "")), isLast: text === "-" || cell.querySelector("s") !== null};
  });
  const order = new Intl.Collator(undefined, {numeric: true}).compare;
  rows.sort((a, b) => a.isLast - b.isLast
    || (up ? 1 : -1) * (isNaN(a.number - b.number) ? order(a.text, b.text) : a.number - b.number));
  table.tBodies[0].append(...rows.map(entry => entry.row));
}

// Paper cannot scroll, so a wide table is scaled down to fit it.
function fitTablesToPaper() {
  const tables = [...document.querySelectorAll("table")];
  for (const table of tables) table.style.cssText = "width: min-content; zoom: 1";
  const widths = tables.map(table => table.offsetWidth);
  tables.forEach((table, at) => table.style.cssText = `--fit: ${Math.min(0.85, PAPER.width / widths[at])}`);
}

const boards = Object.entries(BOARDS).map(([id, board]) => new Board(id, board));
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.tabIndex = 0;
  heading.onclick = () => sortBy(heading);
  heading.onkeydown = event => event.key === "Enter" && sortBy(heading);
}
addEventListener("beforeprint", () => {
  fitTablesToPaper();
  for (const board of boards) board.drawOnPaper();
});
addEventListener("afterprint", () => boards.forEach(board => board.clearPaper()));
