// Shows what ran at the same time: a chart for each task, with one lane for the model's turns and one for each call.

import { useMemo } from "preact/hooks";
import { duration, gist, nameOf } from "./format.js";
import { useNow } from "./hooks.js";
import { html } from "./ui.js";

/** Time in which nothing works is drawn as no more than this many seconds, or a night's wait would hide the rest. */
const LONGEST_PAUSE = 2;
const KINDS = { turn: "Model", running: "Call", agent: "Subagent", held: "Waiting" };
const works = (span) => ["turn", "running", "agent"].includes(span.kind);

export const Timeline = ({ log, from, reveal }) => useMemo(() => charts(log, from, reveal), [log.revision, from]);

function charts(log, from, reveal) {
  const entries = log.entries.slice(from),
    first = entries[0]?.seq ?? Infinity;
  const turns = Map.groupBy(
    log.turns.filter((turn) => turn.seq >= first),
    (turn) => turn.task,
  );
  const calls = Map.groupBy(
    entries.filter((entry) => entry.spans?.length),
    (call) => call.task,
  );
  const tasks = [...new Set([...calls.keys(), ...turns.keys()])]
    .filter(Boolean)
    .sort((one, other) => other.key - one.key);
  return html`
    <aside class="timeline" aria-label="Timeline" tabindex="0">
      <header>
        <h2>Timeline</h2>
        <p class="legend">
          ${Object.entries(KINDS).map(([kind, name]) => html`<span><i class="span is-${kind}" />${name}</span>`)}
        </p>
      </header>
      ${tasks.length === 0 && html`<p class="small">Once the agent works, this shows what ran at the same time.</p>`}
      ${tasks.map((task) => html`
        <${Chart} key=${task.key} task=${task} reveal=${reveal}
          lanes=${lanesOf(log, turns.get(task) ?? [], calls.get(task) ?? [], 0)} />
      `)}
      ${from > 0 && tasks.length > 0 && html`<p class="small">“Show earlier” adds earlier steps here too.</p>`}
    </aside>
  `;
}

/** A subagent's lanes follow its call's, once its conversation has been opened. */
function lanesOf(log, turns, calls, depth) {
  const own = ({ child }) =>
    child
      ? lanesOf(
          child,
          child.turns.slice(-30),
          child.entries.filter((entry) => entry.spans?.length).slice(-30),
          depth + 1,
        )
      : [];
  const lane = (call) => ({
    name: nameOf(call),
    about: gist(call),
    spans: call.spans,
    id: `${log.session} ${call.id}`,
    depth,
  });
  return [
    ...(turns.length ? [{ name: "Model", spans: turns, depth }] : []),
    ...calls.flatMap((call) => [lane(call), ...own(call)]),
  ];
}

function Chart({ task, lanes, reveal }) {
  const spans = lanes.flatMap((lane) => lane.spans);
  const now = useNow(spans.some((span) => !span.end));
  const end = (span) => span.end ?? Math.max(now, span.start);
  const { places, length, busy, most } = scale(lanes, end);
  const percent = (seconds) => `${(100 * seconds) / length}%`;
  const bar = (span) => html`
    <i class="span is-${works(span) ? span.kind : "held"}" style=${{
      left: percent(places.get(span.start)),
      width: percent(places.get(end(span)) - places.get(span.start)),
    }} />
  `;
  const lane = ({ name, about, spans, id, depth }) => html`
    <${id ? "button" : "div"} class="lane" style=${{ "--depth": depth }} onClick=${id && (() => reveal(id))}>
      <span class="name"><strong>${name}</strong> ${about}</span>
      <span class="took">${duration(spans.reduce((sum, span) => sum + end(span) - span.start, 0))}</span>
      <span class="track">${spans.map(bar)}</span>
    <//>
  `;
  return html`
    <section>
      <h3>${task.title.slice(0, 200)}</h3>
      <p class="facts"><span>${duration(busy)} of work</span>${most > 1 && html`<span>up to ${most} at once</span>`}</p>
      ${lanes.map(lane)}
    </section>
  `;
}

/** Where each moment lies on the axis, the total working time, and the most top-level lanes that worked at once. */
function scale(lanes, end) {
  const edges = lanes.flatMap(({ spans, depth }) =>
    spans.flatMap((span) => {
      const weight = Number(works(span) && depth === 0);
      return [
        [span.start, weight],
        [end(span), -weight],
      ];
    }),
  );
  edges.sort(([one, first], [other, second]) => one - other || first - second);
  const places = new Map();
  let length = 0,
    busy = 0,
    working = 0,
    most = 0,
    last = edges[0][0];
  for (const [moment, change] of edges) {
    length += working > 0 ? moment - last : Math.min(moment - last, LONGEST_PAUSE);
    busy += working > 0 ? moment - last : 0;
    places.set((last = moment), length);
    most = Math.max(most, (working += change));
  }
  return { places, length: length || 1, busy, most };
}
