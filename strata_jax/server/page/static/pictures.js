// Pictures on the page: how they come in, as files that are chosen, pasted or dropped, and how they are shown.

import { button, byId, element } from "./dom.js";
import { loadPicture } from "./picture_store.js";

const SERVERS_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every request holds all the chat's pictures, so a large file is made smaller.
const LARGEST_FILE_BYTES = 2 << 20;
const MOST_PIXELS = 2048 * 2048;
const JPEG_QUALITY = 0.92;

function asSmallJpeg(bitmap) {
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

/** A data URL that the server can read. It fails if the browser cannot read the file as a picture. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  if (!SERVERS_TYPES.includes(file.type) || file.size > LARGEST_FILE_BYTES) return asSmallJpeg(bitmap);
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

export function onFilesGiven(listener) {
  const chooser = byId("picture-files");
  byId("attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    listener([...chooser.files]);
    chooser.value = ""; // so that the same file can be chosen again
  };
  byId("question").onpaste = (event) => {
    const { files, types } = event.clipboardData;
    const isCopiedText = types.includes("text/html") && types.includes("text/plain"); // office programs add a picture
    if (!files.length || isCopiedText) return;
    event.preventDefault();
    listener([...files]);
  };
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault(); // or the browser would leave the page to show the file
    listener([...event.dataTransfer.files]);
  });
}

/** An item for a list of class "pictures". With `onRemove` it has a button for that. */
export function pictureItem(picture, onRemove) {
  const image = element("img", { alt: picture.name, title: picture.name });
  loadPicture(picture.id).then((url) => {
    if (url) image.src = url;
    else image.replaceWith(`This browser no longer has ${picture.name}.`);
  });
  const item = element("li", {}, image);
  if (onRemove) item.append(button("×", () => onRemove(picture), { ariaLabel: `Remove ${picture.name}` }));
  return item;
}
