import assert from "node:assert/strict";
import { test } from "node:test";
import { Screen } from "./assets/screen.js";

const text = (screen) => screen.lines.map((cells) => cells.map((cell) => cell.text).join("").trimEnd()).join("|");

test("sequences, whole or a character at a time", () => {
  for (const [input, want] of Object.entries({
    "abcdefg\r\nh": "abcde|fg|h",
    "abcde\r\nf": "abcde|f|",
    "1\r\n2\r\n3\r\n4": "2|3|4",
    "abc\b\b^[K": "a||",
    "abc^[1;2H^[P": "ac||",
    "abc^[1;2H^[2@": "a  bc||",
    "a\r\nb\r\nc^[2;1H^[M": "a|c|",
    "a\r\nb\r\nc^[2;1H^[L": "a||b",
    "a\r\nb\r\nc^[1;2r^[2;1H\n": "b||c",
    "a^[H^M": "|a|",
    "a^[?1049hb^[2J^[?1049lc": "ac||",
    "^]0;title\x07^]52;c;x^\\^P1$r^\\a": "a||",
    "^[38;5;200;1ma^[>4;2m^[0 qb": "ab||",
    "abcd漢e\u0301\u202e": "abcd|漢e\u0301|",
    "^(0lqk^(Bq": "┌─┐q||",
  })) {
    const sequence = input.replaceAll("^", "\x1b");
    for (const pieces of [[sequence], [...sequence]]) {
      const screen = new Screen(5, 3);
      for (const piece of pieces) screen.write(piece);
      assert.equal(text(screen), want, JSON.stringify(input));
    }
  }
});

test("no input changes the screen's size, or makes it grow", () => {
  let seed = 1;
  const pick = (choices) => {
    seed = (seed * 48271) % 2147483647;
    return choices[seed % choices.length];
  };
  const numbers = ["", "0", "2", "4", "7;3", "99999999999", "1e9", "-3", "?7", "?1049", "38;2", ";;"];
  const screen = new Screen(7, 4, () => {});
  for (let i = 0; i < 50_000; i++) {
    screen.write(pick([`\x1b[${pick(numbers)}${pick("@ABCDEFGHJKLMPSTXbcdhlmnrsu")}`, `\x1b${pick("78DEM(]")}`, pick("ab漢\u0301\n\r\b\t\x07")]));
    if (i % 500 === 0) screen.resize(pick([3, 7, 12]));
    const whole = (cells) => cells.length === screen.cols && [...cells].every((cell) => cell.text.length <= 10);
    assert.ok(screen.lines.length === 4 && screen.lines.every(whole) && screen.scrolledOff.length <= 1000, `after ${i}`);
  }
});
