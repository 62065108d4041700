// The part of an xterm that shells, pagers and editors use. Its input is hostile: it sets no
// title, link or clipboard, and no sequence costs more than the screen's size.

const plain = Object.freeze({});
const blank = Object.freeze({ text: " ", style: plain });
const maxScrollback = 1000;
const maxSequence = 4096;
const wide = /[\p{Emoji_Presentation}\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\uff01-\uff60\u{20000}-\u{3fffd}]/u;
const lineDrawing = { j: "┘", k: "┐", l: "┌", m: "└", n: "┼", q: "─", t: "├", u: "┤", v: "┴", w: "┬", x: "│" };
const flags = { 1: "bold", 2: "faint", 3: "italic", 4: "underline", 7: "inverse" };
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Screen {
  // reply sends the answer to a program's question back to it.
  constructor(cols, rows, reply) {
    Object.assign(this, { cols, rows, reply, scrolledOff: [], sequence: null });
    this.reset();
  }

  reset() {
    Object.assign(this, { x: 0, y: 0, top: 0, bottom: this.rows - 1, style: plain, drawing: false, saved: {}, primary: null });
    this.modes = { cursor: true, wrap: true };
    this.lines = this.blankLines(this.rows);
  }

  blanks(count) {
    return new Array(count).fill(this.style.background === undefined ? blank : { text: " ", style: { background: this.style.background } });
  }

  blankLines(count) {
    return Array.from({ length: count }, () => this.blanks(this.cols));
  }

  resize(cols) {
    for (const line of [...this.lines, ...(this.primary ?? [])]) {
      line.length = cols;
      line.fill(blank, this.cols);
    }
    this.cols = cols;
    this.moveTo(this.x, this.y);
  }

  write(text) {
    for (const character of text) {
      if (this.sequence !== null) this.continueSequence(character);
      else if (/\p{Cc}/u.test(character)) this.control(character);
      else if (!/\p{Cf}/u.test(character)) this.print((this.drawing && lineDrawing[character]) || character);
    }
  }

  print(text) {
    if (/\p{M}/u.test(text)) {
      const cell = this.lines[this.y][this.x - 1];
      if (cell?.text.length < 8) this.lines[this.y][this.x - 1] = { ...cell, text: cell.text + text };
      return;
    }
    const width = wide.test(text) ? 2 : 1;
    if (this.x + width > this.cols) {
      if (this.modes.wrap) this.lineFeed();
      this.x = this.modes.wrap ? 0 : this.cols - width;
    }
    if (this.modes.insert) this.splice(0, width);
    this.lines[this.y][this.x++] = { text, style: this.style };
    if (width === 2) this.lines[this.y][this.x++] = { text: "", style: this.style };
    this.last = text;
  }

  control(character) {
    if (character === "\x1b") this.sequence = "";
    else if (character === "\r") this.x = 0;
    else if (character === "\b") this.moveTo(Math.min(this.x, this.cols - 1) - 1, this.y);
    else if (character === "\t") this.moveTo((this.x | 7) + 1, this.y);
    else if ("\n\v\f".includes(character)) this.lineFeed();
  }

  continueSequence(character) {
    const begun = this.sequence;
    const isText = /^[\]P^_X]/.test(begun);
    this.sequence = begun.length < maxSequence ? begun + character : null;
    if (character === "\x1b") this.sequence = "";
    else if (character === "\x18" || (isText && character === "\x07")) this.sequence = null;
    else if (begun[0] === "[") {
      if (character >= "@") this.command(begun.slice(1), character);
    } else if (!isText && character >= "0" && (begun || !"[]P^_X".includes(character))) this.escape(begun + character);
  }

  escape(code) {
    this.sequence = null;
    if (code === "7") this.saved = { x: this.x, y: this.y, style: this.style };
    else if (code === "8") this.restore();
    else if (code === "D" || code === "E") this.write(code === "E" ? "\r\n" : "\n");
    else if (code === "M" && this.y === this.top) this.scroll(this.top, -1);
    else if (code === "M") this.moveTo(this.x, this.y - 1);
    else if (code === "c") this.reset();
    else if (code[0] === "(") this.drawing = code === "(0";
  }

  restore() {
    this.moveTo(this.saved.x ?? 0, this.saved.y ?? 0);
    this.style = this.saved.style ?? plain;
  }

  moveTo(x, y) {
    this.x = clamp(x, 0, this.cols - 1);
    this.y = clamp(y, 0, this.rows - 1);
  }

  lineFeed() {
    if (this.y !== this.bottom) this.y = Math.min(this.y + 1, this.rows - 1);
    else {
      if (this.top === 0 && !this.primary && this.scrolledOff.push(this.lines[0]) > maxScrollback) this.scrolledOff.shift();
      this.scroll(this.top, 1);
    }
  }

  // scroll moves the lines from a row to the region's end up, or for a negative count down.
  scroll(row, count) {
    if (row < this.top || row > this.bottom) return;
    const moved = Math.min(Math.abs(count), this.bottom - row + 1);
    const end = this.bottom - moved + 1;
    this.lines.splice(count > 0 ? row : end, moved);
    this.lines.splice(count > 0 ? end : row, 0, ...this.blankLines(moved));
  }

  // splice removes cells at the cursor, and puts blank ones there.
  splice(removed, added) {
    const line = this.lines[this.y];
    line.splice(this.x, removed, ...this.blanks(Math.min(added, this.cols)));
    this.lines[this.y] = [...line, ...this.blanks(this.cols)].slice(0, this.cols);
  }

  eraseLine(part) {
    this.lines[this.y].fill(this.blanks(1)[0], part === 0 ? this.x : 0, part === 1 ? this.x + 1 : this.cols);
  }

  eraseScreen(part) {
    if (part > 2) return;
    this.eraseLine(part);
    for (let y = part === 0 ? this.y + 1 : 0; y < (part === 1 ? this.y : this.rows); y++) this.lines[y] = this.blanks(this.cols);
  }

  command(parameters, final) {
    this.sequence = null;
    const numbers = parameters.replace(/^\?/, "").split(/[;:]/).map((text) => clamp(Math.trunc(text) || 0, 0, 9999));
    if (parameters[0] === "?" && "hl".includes(final)) for (const mode of numbers.slice(0, 8)) this.setMode(mode, final === "h");
    if (!/^[\d;:]*$/.test(parameters)) return;
    const { x, y } = this;
    const [first, n] = [numbers[0], numbers[0] || 1];
    const place = () => this.moveTo((numbers[1] || 1) - 1, n - 1);
    const commands = {
      A: () => this.moveTo(x, y - n),
      B: () => this.moveTo(x, y + n),
      C: () => this.moveTo(x + n, y),
      D: () => this.moveTo(Math.min(x, this.cols - 1) - n, y),
      E: () => this.moveTo(0, y + n),
      F: () => this.moveTo(0, y - n),
      G: () => this.moveTo(n - 1, y),
      d: () => this.moveTo(x, n - 1),
      H: place,
      f: place,
      J: () => this.eraseScreen(first),
      K: () => this.eraseLine(first),
      L: () => this.scroll(y, -n),
      M: () => this.scroll(y, n),
      S: () => this.scroll(this.top, n),
      T: () => this.scroll(this.top, -n),
      P: () => this.splice(n, 0),
      X: () => this.splice(n, n),
      "@": () => this.splice(0, n),
      b: () => this.write((this.last ?? "").repeat(Math.min(n, this.cols))),
      h: () => first === 4 && this.setMode("insert", true),
      l: () => first === 4 && this.setMode("insert", false),
      m: () => this.setStyle(numbers),
      r: () => this.setRegion(n - 1, Math.min(numbers[1] || this.rows, this.rows) - 1),
      s: () => this.escape("7"),
      u: () => this.restore(),
      c: () => this.reply("\x1b[?1;2c"),
      n: () => first === 6 && this.reply(`\x1b[${y + 1};${Math.min(x + 1, this.cols)}R`),
    };
    commands[final]?.();
  }

  setRegion(top, bottom) {
    if (top < bottom) Object.assign(this, { top, bottom, x: 0, y: 0 });
  }

  setMode(mode, on) {
    const name = { 1: "applicationKeys", 7: "wrap", 25: "cursor", 2004: "bracketedPaste", insert: "insert" }[mode];
    if (name) this.modes[name] = on;
    else if ([47, 1047, 1049].includes(mode) && on !== Boolean(this.primary)) {
      this.escape(on ? "7" : "8");
      [this.lines, this.primary] = on ? [this.blankLines(this.rows), this.lines] : [this.primary, null];
    }
  }

  // A colour is an index of the 256, or an array of red, green and blue.
  setStyle(codes) {
    let style = { ...this.style };
    while (codes.length > 0) {
      const code = codes.shift();
      const [tens, ones] = [Math.floor(code / 10), code % 10];
      const ground = { 3: "color", 9: "color", 4: "background", 10: "background" }[tens];
      if (code === 0) style = {};
      else if (flags[code]) style[flags[code]] = true;
      else if (code === 22) Object.assign(style, { bold: false, faint: false });
      else if (tens === 2 && flags[ones]) style[flags[ones]] = false;
      else if (ground && ones === 8) style[ground] = codes.shift() === 5 ? codes.shift() : codes.splice(0, 3);
      else if (ground) style[ground] = ones === 9 ? undefined : ones + (tens > 4 ? 8 : 0);
    }
    this.style = style;
  }
}
