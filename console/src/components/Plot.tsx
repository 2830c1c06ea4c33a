/** A plot of values over time. */

import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";
import { bytes } from "../format";

// A canvas cannot follow the theme, so these read well on both backgrounds.
const COLOURS = { blue: "#4c7df0", red: "#e5484d", amber: "#d9930d", grey: "#8b93a1" };
const GRID = { stroke: "#8b93a126", width: 1 };
const HEIGHT = 170;
const MIN_SECONDS = 60;
const BINARY_STEPS = Array.from({ length: 45 }, (_, power) => 2 ** power);

interface Series {
  label: string;
  colour: keyof typeof COLOURS;
  values: (number | null)[];
}

interface Props {
  /** Unix times in seconds. */
  times: number[];
  series: Series[];
  /** It writes a value with its unit. Without it, the values are counts. */
  format?: (value: number) => string;
}

/** Each series has narrower bars than the one behind it, so that none hides another. */
function barsFor(at: number, count: number) {
  return uPlot.paths.bars?.({ size: [(0.85 * (count - at)) / count] });
}

function optionsFor({ series, format }: Props, width: number): uPlot.Options {
  const write = format ?? ((value: number) => value.toLocaleString());
  const axis = { stroke: COLOURS.grey, grid: GRID, ticks: { show: false } };
  const wholeSteps = [1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]);
  return {
    width,
    height: HEIGHT,
    cursor: { y: false, drag: { x: false } },
    scales: {
      x: {
        range: (plot) => {
          const [first = 0, last = 0] = [plot.data[0][0], plot.data[0].at(-1)];
          const margin = (last - first) / 100;
          return [Math.min(first - margin, last - MIN_SECONDS), last + margin];
        },
      },
      y: { range: (_, __, max) => [0, max ? 1.1 * max : 1] },
    },
    axes: [
      { ...axis, space: 80, size: 30, values: "{HH}:{mm}:{ss}" },
      {
        ...axis,
        size: format ? 66 : 44,
        values: (_, ticks) => ticks.map(write),
        ...(!format && { incrs: wholeSteps }),
        ...(format === bytes && { incrs: BINARY_STEPS }),
      },
    ],
    series: [
      { label: "Time", value: "{HH}:{mm}:{ss}" },
      ...series.map(({ label, colour }, at) => ({
        label,
        stroke: COLOURS[colour],
        fill: `${COLOURS[colour]}1f`,
        width: 1.5,
        // Counts are bars. Measurements are lines with dots, so that a lone one shows too.
        ...(!format && { paths: barsFor(at, series.length), fill: COLOURS[colour], width: 0 }),
        points: { show: Boolean(format), size: 4, fill: COLOURS[colour] },
        value: (_: uPlot, value: number | null) => (value === null ? "–" : write(value)),
      })),
    ],
  };
}

/** A plot that is as wide as its container. Only its data may change while it is shown. */
export function Plot(props: Props) {
  const container = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>();
  const firstProps = useRef(props);
  useLayoutEffect(() => {
    const element = container.current as HTMLDivElement;
    const made = new uPlot(optionsFor(firstProps.current, element.clientWidth), [[]], element);
    const resize = () => made.setSize({ width: element.clientWidth, height: HEIGHT });
    const observer = new ResizeObserver(resize);
    observer.observe(element);
    plot.current = made;
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, []);
  useLayoutEffect(() => {
    plot.current?.setData([props.times, ...props.series.map((each) => each.values)]);
  });
  return <div class="plot" ref={container} />;
}
