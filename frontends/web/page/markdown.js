// A model's Markdown. This is the only place where anyone's text becomes markup, so it has two guards: the parser
// treats HTML as text and makes no image, and the sanitizer then keeps only the tags that are listed here.

import DOMPurify from "dompurify";
import MarkdownIt from "markdown-it";
import { useLayoutEffect, useRef } from "preact/hooks";
import { visible } from "./format.js";
import { html } from "./ui.js";

const parser = new MarkdownIt({ html: false, breaks: true });

// Loading an image would send its server whatever the model put in the address. A link waits for a person's click.
parser.renderer.rules.image = (tokens, index) => {
  const escape = parser.utils.escapeHtml,
    image = tokens[index];
  return `<a href="${escape(image.attrGet("src"))}">Image: ${escape(image.content || "untitled")}</a>`;
};

// The page's policy allows no style attribute.
parser.core.ruler.push("align", ({ tokens }) => {
  for (const cell of tokens.filter((token) => token.attrGet("style"))) {
    cell.attrs = [["align", cell.attrGet("style").replace("text-align:", "")]];
  }
});

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(
    " ",
  ),
  ALLOWED_ATTR: ["align", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  RETURN_DOM_FRAGMENT: true,
};

/** With `spellsOut`, hidden characters are shown. That comes last, since Markdown can write one as an entity. */
export function Markdown({ text, spellsOut }) {
  const box = useRef();
  useLayoutEffect(() => {
    const clean = DOMPurify.sanitize(parser.render(text), ALLOWED);
    for (const link of clean.querySelectorAll("a[href]")) {
      Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
    }
    const texts = document.createTreeWalker(clean, NodeFilter.SHOW_TEXT);
    while (spellsOut && texts.nextNode()) texts.currentNode.data = visible(texts.currentNode.data);
    update(box.current, clean);
  }, [text]);
  return html`<div class="markdown" dir="auto" ref=${box} />`;
}

/** Gives `shown` the children of `wanted`. What is the same stays in place, since a selection goes with its nodes. */
function update(shown, wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node instanceof Text) updateText(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, node);
    else old.replaceWith(node);
  });
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
}

function updateText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}
