// Opens every fold, then gives the WCAG contrast of each visible piece of convmagic's text.
() => {
  const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  // Read as two opaque pixels, on black and on white, since a faint pixel loses its hue to rounding.
  const parse = (colour) => {
    const [onBlack, onWhite] = ["black", "white"].map((ground) => {
      for (paint.fillStyle of [ground, colour]) paint.fillRect(0, 0, 1, 1);
      return [...paint.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    });
    return [...onBlack, 1 - (onWhite[0] - onBlack[0]) / 255]; // premultiplied
  };
  const over = (top, bottom) => top.map((value, at) => value + bottom[at] * (1 - top[3]));
  const onScreen = (pixel, element) => {
    for (; element; element = element.parentElement) {
      const style = getComputedStyle(element);
      pixel = over(pixel, parse(style.backgroundColor)).map((value) => value * style.opacity);
    }
    return over(pixel, [255, 255, 255, 1]);
  };
  const luminance = (pixel) => {
    const linear = pixel.map((value) => value / 255).map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
  };

  const ours = ":is(.cm-card, .cm-quiet, .cm-xla-log)";
  for (const fold of document.querySelectorAll(`details${ours}, ${ours} details`)) fold.open = true;
  const measured = [];
  for (const element of document.querySelectorAll(`${ours} :not(style)`)) {
    const text = [...element.childNodes].filter((node) => node instanceof Text).map((node) => node.data).join("").trim();
    if (!text || !element.checkVisibility()) continue;
    const shades = [parse(getComputedStyle(element).color), [0, 0, 0, 0]].map((pixel) => luminance(onScreen(pixel, element)));
    const classes = [];
    for (let above = element; above; above = above.parentElement) classes.push(...above.classList);
    const ratio = (Math.max(...shades) + 0.05) / (Math.min(...shades) + 0.05);
    measured.push({ ratio, text: text.slice(0, 40), classes: classes.filter((name) => name.startsWith("cm-")) });
  }
  return measured;
}
