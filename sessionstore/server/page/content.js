// A message's content is text or a list of parts. The page handles it as { text, pictures, documents }.

import { call } from "./api.js";
import { size } from "./dom.js";

const LONGEST_SIDE = 1024;
const MOST_FILE_BYTES = 11 * 2 ** 20; // In base64, that nearly fills a request.
export const NOTHING = { text: "", pictures: [], documents: [] };

export function partsOf(content) {
  if (!Array.isArray(content)) return { ...NOTHING, text: typeof content === "string" ? content : content ? JSON.stringify(content) : "" };
  // A picture at any other address would tell that host who is reading.
  const isPicture = (part) => String(part?.image_url?.url).startsWith("data:image/");
  const isDocument = (part) => part?.type === "document" && typeof part.text === "string";
  const texts = content.filter((part) => !isPicture(part) && !isDocument(part)).map((part) => part?.text ?? `[${part?.type}]`);
  return { text: texts.join("\n"), pictures: content.filter(isPicture).map((part) => part.image_url.url), documents: content.filter(isDocument) };
}

// A message that is sent again unchanged has its stored `parts`, of which the page may not show all.
export function contentOf({ text, pictures, documents, parts }) {
  if (parts) return parts;
  if (!pictures.length && !documents.length) return text;
  return [...documents, ...pictures.map((url) => ({ type: "image_url", image_url: { url } })), ...(text ? [{ type: "text", text }] : [])];
}

export const isEmpty = ({ text, pictures, documents }) => !text.trim() && !pictures.length && !documents.length;

export function joined(first, second) {
  const text = [first.text, second.text].filter(Boolean).join("\n\n");
  return { text, pictures: [...first.pictures, ...second.pictures], documents: [...first.documents, ...second.documents] };
}

export async function documentOf(file) {
  if (file.size > MOST_FILE_BYTES) throw new Error(`“${file.name}” is larger than the ${size(MOST_FILE_BYTES)} that this page can send.`);
  const data = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(new Error(`“${file.name}” cannot be read.`)) });
    reader.readAsDataURL(file);
  });
  return call("POST", "v1/documents", { filename: file.name.toWellFormed(), file_data: data.includes(",") ? data : "" });
}

// A photo is drawn anew at a size that a model can use, which also drops the place where it was taken.
export async function pictureOf(file) {
  const image = await createImageBitmap(file).catch(() => Promise.reject(new Error(`“${file.name}” is not a picture that this browser can read.`)));
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const drawing = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  drawing.fillRect(0, 0, width, height);
  drawing.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
