// The images that wait to go with the next message. They are attached with the button, pasted or dropped.

import { byId, html } from "./dom.js";

const THUMBNAIL_HEIGHT = 128;
const [playground, tray, picker] = ["playground", "attached", "picker"].map(byId);
let waiting = [];
let accepted = false;

export const hasImages = () => waiting.length > 0;

export function acceptImages(takesImages) {
  accepted = takesImages;
  byId("attach").hidden = !takesImages;
}

/** Returns the images that were waiting, each with a promise of its data URL. */
export function takeImages() {
  const taken = waiting;
  show([]);
  return taken;
}

/** Puts back the images of a message that was refused, unless others have been attached since. */
export function restoreImages(images) {
  if (!hasImages()) show(images);
}

/** A thumbnail is a canvas, because the content security policy lets no image come from a data or blob URL. */
export function thumbnail({ file }) {
  const canvas = html("canvas", { class: "thumbnail", role: "img", "aria-label": file.name, width: THUMBNAIL_HEIGHT, height: THUMBNAIL_HEIGHT });
  createImageBitmap(file).then(
    (bitmap) => {
      canvas.width = Math.min(Math.ceil((THUMBNAIL_HEIGHT * bitmap.width) / bitmap.height), 4 * THUMBNAIL_HEIGHT);
      canvas.getContext("2d").drawImage(bitmap, 0, 0, canvas.width, canvas.height);
      bitmap.close();
    },
    () => canvas.replaceWith(html("span", { class: "thumbnail" }, file.name)), // The server reads formats that a browser does not.
  );
  return canvas;
}

function show(images) {
  waiting = images;
  tray.hidden = !images.length;
  tray.replaceChildren(
    ...images.map((image) => {
      const button = html("button", { type: "button", title: "Remove", "aria-label": `Remove ${image.file.name}` }, thumbnail(image));
      button.onclick = () => show(waiting.filter((other) => other !== image));
      return button;
    }),
  );
}

function dataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result ?? "data:;base64,"); // The server explains an empty image.
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  show([...waiting, ...[...files].map((file) => ({ file, url: dataUrl(file) }))]);
  byId("message").focus();
}

byId("attach").onclick = () => picker.click();
picker.onchange = () => {
  attach(picker.files);
  picker.value = "";
};
playground.onpaste = (event) => {
  // Text that is copied from a spreadsheet or a document comes with a picture of itself.
  const { files, types } = event.clipboardData;
  if (!accepted || !files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
};
playground.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  event.dataTransfer.dropEffect = accepted ? "copy" : "none";
};
playground.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // The browser would leave the page to show the file.
  if (accepted) attach(event.dataTransfer.files);
};
