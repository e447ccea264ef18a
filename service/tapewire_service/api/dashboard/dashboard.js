// Names come from clients, so all text enters the page as text nodes, and drawings as images.
const PERIOD_MS = 2000;
const MAX_ROWS = 200;
const $ = (id) => document.getElementById(id);
let timer;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function get(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(`v1/${path}`, { headers, signal: AbortSignal.timeout(30000) });
  if (reply.ok) return reply;
  throw Object.assign(new Error((await reply.json()).error.message), { status: reply.status });
}

const json = async (path) => (await get(path)).json();
const count = (n) => n.toLocaleString("en");
const quiet = (text) => element("p", { className: "quiet" }, text);
const type = (x) => `${x.dtype}[${x.shape.map((d) => (Array.isArray(d) ? "…" : d)).join(", ")}]`;

function bytes(n) {
  const power = Math.min(Math.floor(Math.log10(Math.max(n, 1)) / 3), 4);
  return `${+(n / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(ms) {
  const units = [[86.4e6, "d"], [3.6e6, "h"], [6e4, "min"], [1e3, "s"], [1, "ms"], [1e-3, "µs"]];
  const [size, unit] = units.find(([least]) => ms >= least) ?? [1, "ms"];
  return `${+(ms / size).toPrecision(3)} ${unit}`;
}

function table(id, heads, items, cells, ifEmpty) {
  const row = (tag, values) => element("tr", {}, ...values.map((x) => element(tag, {}, x)));
  const rows = items.slice(0, MAX_ROWS).map((x) => row("td", cells(x)));
  const more = items.length > MAX_ROWS ? [quiet(`and ${count(items.length - MAX_ROWS)} more`)] : [];
  const focused = $(id).contains(document.activeElement) && document.activeElement.id;
  $(id).replaceChildren(
    rows.length ? element("table", {}, row("th", heads), ...rows) : quiet(ifEmpty), ...more);
  if (focused) $(focused)?.focus({ preventScroll: true });
}

function chart(samples, peak) {
  const [svg, path] = ["svg", "path"].map(
    (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const points = samples.map((x, i) => `${i} ${100 - (95 * x) / (peak || 1)}`);
  svg.setAttribute("viewBox", `0 0 ${samples.length - 1} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("d", `M-1 105L${points.join("L")}h1V105`);
  svg.append(path);
  return svg;
}

function showDevices(devices, history) {
  $("devices").replaceChildren(...devices.map((x) => {
    const samples = [...(history[x.name] ?? [0]), x.used_bytes];
    const peak = Math.max(...samples);
    const scale = [`${duration(1000 * (samples.length - 1))} ago`, `peak ${bytes(peak)}`, "now"];
    return element("div", {},
      element("p", {}, element("b", {}, x.name), ` ${bytes(x.used_bytes)} of ${bytes(x.memory_bytes)}`),
      quiet(x.description),
      chart(samples, peak),
      element("p", { className: "quiet scale" }, ...scale.map((text) => element("span", {}, text))));
  }));
}

function showSessions(sessions) {
  const heads = ["Session", "Token", "Device", "Tensors", "Memory", "Pending", "State"];
  const state = (x) => (x.carrier === "http" ? `HTTP, idle ${duration(x.idle_ms)}`
    : x.idle_ms ? `cut for ${duration(x.idle_ms)}` : "connected");
  table("sessions", heads, sessions, (x) => [
    x.id.slice(0, 8), x.token, x.device, count(x.live_tensors), bytes(x.live_bytes),
    count(x.pending), state(x),
  ], "No session is open.");
}

function showFeeds(namespaces) {
  const feeds = Object.entries(namespaces).flatMap(([name, all]) => all.map((x) => [name, x]));
  const waiter = (x) => `${x.token} ${x.session.slice(0, 8)}, for ${x.wants}, ${duration(x.waited_ms)}`;
  table("feeds", ["Namespace", "Feed", "Fill", "Waiting"], feeds, ([namespace, x]) => [
    namespace,
    x.name,
    element("span", {}, element("progress", { max: x.capacity, value: x.size }),
      `${count(x.size)} of ${count(x.capacity)}${x.closed ? ", closed" : ""}`),
    [...x.waiters.slice(0, 4).map(waiter), ...(x.waiting > 4 ? [`and ${x.waiting - 4} more`] : [])]
      .join("\n"),
  ], "There are no feeds.");
}

function showFunctions(functions) {
  functions.sort((a, b) => b.total_ms - a.total_ms);
  table("functions", ["Function", "Id", "Inputs", "Calls", "Total", "Mean"], functions, (x) => [
    element("button", { id: `f${x.id}`, onclick: () => draw(x) }, x.name),
    x.id.slice(0, 8),
    x.inputs.slice(0, 20).map((input) => `${input.name}: ${type(input)}`).join(", "),
    count(x.calls), duration(x.total_ms), x.calls ? duration(x.total_ms / x.calls) : "",
  ], "No function is registered in this token's namespace.");
}

async function draw(chosen) {
  const title = `${chosen.name} ${chosen.id.slice(0, 8)}`;
  $("drawn").textContent = title;
  $("drawings").hidden = false;
  await Promise.all(["forward", "backward"].map(async (side) => {
    $(side).replaceChildren("Drawing…");
    let shown;
    try {
      const reply = await get(`functions/${chosen.id}/drawing?backward=${side === "backward"}`);
      const src = URL.createObjectURL(await reply.blob());
      shown = element("img", { src, alt: `The ${side} graph`, onload: () => URL.revokeObjectURL(src) });
    } catch (error) {
      shown = error.message;
    }
    if ($("drawn").textContent === title) $(side).replaceChildren(shown);
  }));
  $("drawings").scrollIntoView({ block: "nearest" });
}

async function load() {
  const { token, version, uptime_ms, devices } = await json("status");
  const wide = token.scope === "admin" ? "admin/" : "";
  const [history, { sessions }, feeds, { functions }] = await Promise.all([
    json("devices/history"), json(`${wide}sessions`),
    token.scope === "call" ? { feeds: [] } : json(`${wide}feeds`), json("functions"),
  ]);
  $("about").textContent = `${version}, up ${duration(uptime_ms)}; ${token.name}, scope ${token.scope}`;
  showDevices(devices, history.used_bytes);
  showSessions(sessions);
  showFeeds(feeds.namespaces ?? { [token.namespace]: feeds.feeds });
  showFunctions(functions);
}

async function refresh() {
  const error = await load().catch((reason) => reason);
  const hadToken = sessionStorage.getItem("token") !== null;
  const isRefused = error?.status === 401;
  if (isRefused) sessionStorage.removeItem("token");
  $("sign-in").hidden = !isRefused;
  $("forget").hidden = isRefused || !hadToken;
  $("problem").hidden = !error || (isRefused && !hadToken);
  $("problem").textContent = error?.status ? `The server refused: ${error.message}`
    : "The server cannot be reached, so this may be out of date. Trying again.";
  if (isRefused || !error) document.querySelector("main").hidden = isRefused;
  clearTimeout(timer);
  if (!isRefused && !document.hidden) timer = setTimeout(refresh, PERIOD_MS);
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.replace(/[^!-~]/g, ""));
  $("token").value = "";
  refresh();
};
$("forget").onclick = () => {
  sessionStorage.removeItem("token");
  location.reload();
};
document.onvisibilitychange = refresh;
refresh();
