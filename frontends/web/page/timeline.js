// Shows what ran at the same time: a chart for each task, with one lane for the model's turns and one for each call.

import { useMemo } from "preact/hooks";
import { count, duration, gist, nameOf } from "./format.js";
import { useNow } from "./hooks.js";
import { html } from "./ui.js";

/** Time in which nothing works is drawn as no more than this many seconds, or a night's wait would hide the rest. */
const LONGEST_PAUSE = 2;
const SUBAGENT_LANES = 30;
/** Bars are placed on a grid this fine, and those that then coincide are drawn once. */
const TRACK_STEPS = 400;
const KINDS = { turn: "Model", running: "Call", agent: "Subagent", held: "Waiting" };
const works = (span) => ["turn", "running", "agent"].includes(span.kind);

export const Timeline = ({ log, from, reveal }) => useMemo(() => charts(log, from, reveal), [log.revision, from]);

const callsOf = (log) => log.entries.filter((entry) => entry.spans?.length);

/** Each task that reaches the entry at `from` gets a chart, and the chart covers all of that task. */
function charts(log, from, reveal) {
  const first = log.entries[from]?.seq ?? Infinity;
  const turns = Map.groupBy(log.turns, (turn) => turn.task),
    calls = Map.groupBy(callsOf(log), (call) => call.task);
  const isShown = (step) => step.seq >= first || (first < Infinity && step.spans && !step.result);
  const shown = [...turns.values(), ...calls.values()].flat().filter(isShown);
  const tasks = [...new Set(shown.map((step) => step.task))].filter(Boolean).sort((one, other) => other.key - one.key);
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
          lanes=${lanesOf(log, turns.get(task) ?? [], calls.get(task) ?? [], isShown)} />
      `)}
      ${tasks.length > 0 && tasks.at(-1) !== log.turns[0]?.task && html`
        <p class="small">“Show earlier” adds earlier tasks here too.</p>
      `}
    </aside>
  `;
}

/**
 * The calls that are not shown share one lane. A subagent's lanes follow its call's, once its conversation has been
 * opened. A lane leads to its `call`, which is drawn within the session's own entry `root`.
 */
function lanesOf(log, turns, calls, isShown, depth = 0, root = null) {
  const lane = (call, fields) => ({ ...fields, depth, call: `${log.session} ${call.id}`, root: root ?? call });
  function subagentLanes(call) {
    const own = callsOf(call.child),
      latest = new Set(own.slice(-SUBAGENT_LANES));
    return lanesOf(call.child, call.child.turns, own, (one) => latest.has(one), depth + 1, root ?? call);
  }
  const earlier = calls.filter((call) => !isShown(call)),
    lanes = turns.length ? [{ name: "Model", spans: turns, depth }] : [];
  if (earlier.length) {
    const spans = earlier.flatMap((call) => call.spans);
    lanes.push(lane(earlier[0], { name: count(earlier.length, "earlier call"), spans }));
  }
  for (const call of calls.filter(isShown)) {
    lanes.push(lane(call, { name: nameOf(call), about: gist(call), spans: call.spans }));
    if (call.child) lanes.push(...subagentLanes(call));
  }
  return lanes;
}

function Chart({ task, lanes, reveal }) {
  const spans = lanes.flatMap((lane) => lane.spans);
  const now = useNow(spans.some((span) => !span.end));
  const end = (span) => span.end ?? Math.max(now, span.start);
  const { places, length, busy, most } = scale(lanes, end);
  const percent = (moment) => (100 * Math.round((TRACK_STEPS * places.get(moment)) / length)) / TRACK_STEPS;
  function bars(spans) {
    const all = spans.map((span) => [works(span) ? span.kind : "held", percent(span.start), percent(end(span))]);
    return [...Map.groupBy(all, String).values()].map(([[kind, left, right]]) => html`
      <i class="span is-${kind}" style=${{ left: `${left}%`, width: `${right - left}%` }} />
    `);
  }
  const lane = ({ name, about, spans, call, root, depth }) => html`
    <${call ? "button" : "div"} class="lane" style=${{ "--depth": depth }}
      onClick=${call && (() => reveal(call, root))}>
      <span class="name"><strong>${name}</strong> ${about}</span>
      <span class="took">${duration(spans.reduce((sum, span) => sum + end(span) - span.start, 0))}</span>
      <span class="track">${bars(spans)}</span>
    <//>
  `;
  return html`
    <section>
      <h3>${task.title?.slice(0, 200) || "A message with no text"}</h3>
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
