"use strict";
// Names of classes, files and models are users' text. They only ever become `textContent`.

const byId = (id) => document.getElementById(id);

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// An element with no text is hidden.
function show(node, text) {
  return Object.assign(node, { textContent: text, hidden: !text });
}

