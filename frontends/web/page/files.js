// A message's attachments on their way to the server, and links to a session's files.

import { at, request, token } from "./api.js";
import { size, visible } from "./format.js";
import { useAction } from "./hooks.js";
import { keptFile } from "./kept.js";
import { Icon, Problem, html } from "./ui.js";

const MOST_OF_A_KIND = 20;
const MOST_IMAGE_BYTES = 11 * 2 ** 20; // In base64, this is just under the limit on a request.
const SAVING_MS = 60_000;

/** The model is shown an image. Anything else is uploaded, including the kinds of image that no model can read. */
export const isImage = (file) => /^image\/(png|jpeg|webp|gif|bmp|tiff)$/.test(file.type);

/** Throws if one message cannot have all of these. */
export function check(all, mostBytes) {
  const images = all.filter(isImage);
  if (Math.max(images.length, all.length - images.length) > MOST_OF_A_KIND)
    throw Error(`A message may have ${MOST_OF_A_KIND} images and ${MOST_OF_A_KIND} other files at most.`);
  if (images.reduce((sum, file) => sum + file.size, 0) > MOST_IMAGE_BYTES)
    throw Error("A message's images may have 11 MB in all.");
  const large = all.find((file) => file.size > mostBytes);
  if (large) throw Error(`${large.name} is over the limit of ${size(mostBytes)} for a file.`);
}

/** A folder that is dropped looks like a file until it is read. */
export const checkReadable = (file) =>
  file.slice(0, 1).arrayBuffer().catch(() => {
    const advice = "If it is a folder, put it in an archive. If it has changed, attach it again.";
    throw Error(`${file.name} cannot be read. ${advice}`);
  });

/** A message's parts for its kept files. `query` gives what to add to the address of the next upload. */
export async function partsOf(kept, session, query, onUpload) {
  const files = await Promise.all(kept.map(keptFile)),
    parts = [];
  await Promise.all(files.map(checkReadable));
  for (const file of files) {
    parts.push(await (isImage(file) ? imagePart(file) : filePart(file, session, query())));
    if (!isImage(file)) onUpload?.();
  }
  return parts;
}

const imagePart = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image", name: file.name.slice(-200), data: reader.result.split(",")[1] });
    reader.onerror = () => reject(Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

const uploads = new WeakMap();

/** Uploads a file, unless an earlier try to send its message has done so. */
async function filePart(file, session, query) {
  if (uploads.get(file)?.session !== session) {
    const path = `${at(session, "files")}?${new URLSearchParams({ name: file.name, ...query })}`;
    uploads.set(file, { session, part: await (await request(path, { body: file, signal: null })).json() });
  }
  return uploads.get(file).part;
}

/** The files of the item `seq`. Those of an answer say for themselves where they are. */
export const Files = ({ session, seq, files }) =>
  files &&
  html`
    <div class="files">
      ${files.map((file, index) => html`
        <${Download} path=${at(session, "files", file.seq ?? seq, file.index ?? index)} file=${file} />
      `)}
    </div>
  `;

/** A link cannot send the token, so with one, the bytes are fetched first. With cookies, the browser does it all. */
function Download({ path, file }) {
  const action = useAction(),
    isBusy = action.state === "busy";
  function save(event) {
    if (!token.get()) return;
    event.preventDefault();
    if (isBusy) return;
    action.run(async () => {
      const href = URL.createObjectURL(await (await request(path, { signal: null })).blob());
      Object.assign(document.createElement("a"), { href, download: file.name }).click();
      setTimeout(() => URL.revokeObjectURL(href), SAVING_MS);
    });
  }
  return html`
    <a class="button" href=${path} download=${file.name} onClick=${save}>
      <${Icon} name=${isBusy ? "spinner" : "file"} />
      <span>${visible(file.name)}</span> <span class="small">${size(file.size)}</span>
    </a>
    <${Problem} error=${action.error} />
  `;
}
