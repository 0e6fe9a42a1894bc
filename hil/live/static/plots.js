// The page's plots and colours.

const style = getComputedStyle(document.documentElement);
export const getThemeColour = (name) => style.getPropertyValue(`--${name}`).trim();
const getRemPx = () => parseFloat(style.fontSize);

// The Okabe-Ito palette, which is colour-blind safe, with white instead of black.
const RADIO_COLOURS = ["#56b4e9", "#e69f00", "#00c08d", "#cc79a7", "#f0e442", "#ffffff", "#d55e00", "#3b8fd0"];
export const getRadioColour = (index) => RADIO_COLOURS[index % RADIO_COLOURS.length];

const COLOUR_MAP = [[13, 17, 23], [38, 52, 122], [30, 130, 150], [110, 205, 110], [252, 235, 90]];

// Returns [red, green, blue] for `fraction`, from 0 to 1.
export function interpolateColour(fraction) {
  const position = Math.min(Math.max(fraction, 0), 0.999) * (COLOUR_MAP.length - 1);
  const [low, high] = COLOUR_MAP.slice(Math.floor(position));
  return low.map((value, channel) => value + (high[channel] - value) * (position % 1));
}

// Returns a range function that rounds to multiples of `step`, so that small changes in the values do not move the axis.
export const createSteppedRange = (step) => (_, low, high) => [Math.floor(low / step) * step, (Math.floor(high / step) + 1) * step];

export const createSeries = (stroke, overrides) => ({ stroke, width: 1.6, spanGaps: true, points: { show: false }, ...overrides });

const TICK_INCREMENTS = Array.from({ length: 41 }, (_, power) => [1, 2, 5].map((digit) => Number(`${digit}e${power - 20}`))).flat();

function createAxis(overrides) {
  return {
    stroke: getThemeColour("muted"),
    font: `${0.8 * getRemPx()}px system-ui, sans-serif`,
    grid: { stroke: getThemeColour("line"), width: 1 },
    incrs: TICK_INCREMENTS,
    ticks: { show: false },
    values: (_, splits) => splits.map((value) => String(Number(value.toPrecision(8)))),
    ...overrides,
  };
}

// A plot that fills its container, and is rebuilt when the container's size or the kind of data changes.
export class Plot {
  constructor(id) {
    this.container = document.getElementById(id);
    new ResizeObserver(() => this.build()).observe(this.container);
  }

  // A series with `scale: "right"` gets an axis of its own. `kind` names the choice of series.
  show(data, series, scales = {}, kind = series.length) {
    const canReuse = this.plot && kind === this.kind;
    Object.assign(this, { data, series, scales, kind });
    canReuse ? this.plot.setData(data) : this.build();
  }

  clear() {
    this.data = null;
    this.build();
  }

  build() {
    this.plot?.destroy();
    this.plot = null;
    if (!this.data || !this.container.clientWidth) return;
    const vertical = { size: 3.4 * getRemPx(), space: 1.8 * getRemPx() };
    const axes = [createAxis({ size: 1.6 * getRemPx(), space: 4.5 * getRemPx() }), createAxis(vertical)];
    const hasRightAxis = this.series.some((series) => series.scale === "right");
    if (hasRightAxis) axes.push(createAxis({ ...vertical, scale: "right", side: 1, grid: { show: false }, stroke: getThemeColour("second") }));
    const options = {
      width: this.container.clientWidth,
      height: this.container.clientHeight,
      padding: [0.5 * getRemPx(), hasRightAxis ? 0 : 1.5 * getRemPx(), 0, 0],
      cursor: { show: false },
      legend: { show: false },
      scales: { ...this.scales, x: { time: false, ...this.scales.x } },
      series: [{}, ...this.series],
      axes,
    };
    this.plot = new uPlot(options, this.data, this.container);
  }
}

// One row for each spectrum, coloured from the lowest level to the highest. A null spectrum leaves its row blank, but the last is never null.
export function drawWaterfall(canvas, spectra, rowCount) {
  const binCount = spectra.at(-1).length;
  Object.assign(canvas, { width: binCount, height: rowCount });
  const levels = Float32Array.from(spectra.filter(Boolean).filter((_, row) => row % 8 === 0).flat()).sort();
  const low = levels[Math.floor(0.02 * levels.length)] - 3;
  const span = Math.max(levels.at(-1) - low + 6, 30);
  const palette = Array.from({ length: 256 }, (_, step) => [...interpolateColour(step / 255), 255]);
  const colours = new Uint32Array(Uint8Array.from(palette.flat()).buffer);
  const image = new ImageData(binCount, rowCount);
  const pixels = new Uint32Array(image.data.buffer);
  spectra.toReversed().forEach((spectrum, row) => {
    for (let bin = 0; spectrum && bin < binCount; bin++) {
      pixels[row * binCount + bin] = colours[Math.min(Math.max(Math.round((255 * (spectrum[bin] - low)) / span), 0), 255)];
    }
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}
