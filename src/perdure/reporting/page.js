// Draws the page from its content, and for `perdure watch` keeps it up to date.
const main = document.querySelector("main");
const first = JSON.parse(document.getElementById("content").textContent);

function make(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

async function loadLibrary() {
  const bytes = Uint8Array.from(atob(document.getElementById("library").textContent), (c) => c.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  make("script", document.head, { textContent: await new Response(unpacked).text() });
}

function newFigure(part) {
  const figure = make("figure", main, { className: part.wide ? "wide" : "" });
  figure.dataset.name = part.name;
  const caption = make("figcaption", figure);
  make("b", caption, { textContent: part.title });
  const chart = make("div", figure, { className: "chart" });
  make("p", figure);
  for (const [format, scale] of [["svg", 1], ["png", 3]]) {
    const size = () => ({ width: chart.clientWidth, height: chart.clientHeight });
    const onclick = () => Plotly.downloadImage(chart, { format, scale, filename: part.name, ...size() });
    make("button", caption, { textContent: format.toUpperCase(), onclick });
  }
  return figure;
}

// A figure's element is kept from one update to the next, and with it the reader's zoom. So are open details.
async function draw(content) {
  const old = new Map([...main.children].map((element) => [element.key, element]));
  const open = new Set([...main.querySelectorAll("details[open] summary")].map((summary) => summary.textContent));
  const elements = content.parts.map((part) => {
    const key = part.html ?? part.name;
    const element = old.get(key) ?? (part.html ? make("div", main, { innerHTML: part.html }) : newFigure(part));
    old.delete(key);
    return Object.assign(element, { key });
  });
  for (const element of [...main.children].filter((child) => !elements.includes(child))) {
    element.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
    element.remove();
  }
  elements.forEach((element, index) => main.children[index] === element || main.insertBefore(element, main.children[index]));
  for (const summary of main.querySelectorAll("summary")) summary.parentElement.open = open.has(summary.textContent);
  for (const [index, part] of content.parts.entries()) {
    if (part.html) continue;
    const chart = elements[index].querySelector(".chart");
    elements[index].querySelector("p").textContent = part.note;
    chart.style.height = `${part.layout.height}px`;
    await Plotly.react(chart, part.data, part.layout, { responsive: true, displayModeBar: false });
  }
  document.body.dataset.drawn = "true";
}

async function follow(address) {
  const status = document.getElementById("live");
  for (let last = ""; ; await new Promise((wake) => setTimeout(wake, 1000))) {
    try {
      const response = await fetch(address);
      const text = await response.text();
      if (response.ok && text !== last) await draw(JSON.parse((last = text)));
      status.textContent = response.ok ? "live" : text;
    } catch {
      status.textContent = "not live: perdure watch has stopped";
    }
  }
}

await loadLibrary();
await draw(first);
if (first.live_from) follow(first.live_from);
