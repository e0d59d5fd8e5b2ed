"use strict";
// Everything that the sidecar says is put on the page as text, never as markup.

const find = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const styled = (name, ...content) => html("span", { class: name }, ...content);
const small = (text) => text && html("small", {}, text);
const code = (text) => html("code", {}, text);

// It is stretched to fill its place.
const drawing = (label, width, height, ...shapes) => svg("svg",
  { role: "img", "aria-label": label, viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, ...shapes);

// What has not changed stays in place, with its selection and its tooltip.
function show(parent, wanted) {
  const old = [...parent.children], nodes = wanted.filter(Boolean);
  nodes.forEach((node, at) => {
    if (!old[at]) parent.append(node);
    else if (!old[at].isEqualNode(node)) old[at].replaceWith(node);
  });
  old.slice(nodes.length).forEach((node) => node.remove());
}
