//! Draws a simulation: a row for each pipeline, with its CPU beside its latency.

use weir_model::units::show_duration;
use weir_simulator::{Outcome, Point, Settings};

use super::clock;

const MOST_ROWS: usize = 12;
/// In pixels: one chart, the space that it takes with its labels, and the top left corner of the first.
const CHART: (f64, f64) = (480.0, 130.0);
const CELL: (f64, f64) = (560.0, 185.0);
const CORNER: (f64, f64) = (64.0, 40.0);
const LEGEND_ENTRIES_PER_LINE: usize = 7;
/// Okabe and Ito's palette, which readers with colour blindness can tell apart.
const COLOURS: [&str; 8] =
    ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a800", "#000000"];
const USED: &str = "#cfcfcf";
const OBJECTIVE: &str = "#b2182b";

struct Chart<'a> {
    svg: &'a mut String,
    corner: (f64, f64),
    /// From a value to its height, from 0 to 1.
    scale: &'a dyn Fn(f64) -> f64,
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    let escaped = words.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, " ");
    format!("<text x='{x:.0}' y='{y:.0}' {attributes}>{escaped}</text>\n")
}

/// The least of 1, 2 and 5 times a power of ten that is at least `value`.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|digit| digit * power)
        .find(|round| *round >= value)
        .unwrap_or(10.0 * power)
}

impl Chart<'_> {
    fn y(&self, value: f64) -> f64 {
        self.corner.1 + CHART.1 * (1.0 - (self.scale)(value).clamp(0.0, 1.0))
    }

    fn frame(&mut self, title: &str, duration: f64, ticks: impl Iterator<Item = (f64, String)>) {
        let (left, top) = self.corner;
        *self.svg += &text(left, top - 9.0, "font-weight='bold'", title);
        for (value, label) in ticks {
            self.rule(value, "stroke='#e6e6e6'");
            *self.svg += &text(left - 6.0, self.y(value) + 4.0, "text-anchor='end'", &label);
        }
        for quarter in [0.0, 0.25, 0.5, 0.75, 1.0] {
            *self.svg += &text(
                left + quarter * CHART.0,
                top + CHART.1 + 15.0,
                "text-anchor='middle'",
                &clock(quarter * duration),
            );
        }
    }

    fn rule(&mut self, value: f64, style: &str) {
        *self.svg += &format!("<path d='M{:.0} {:.1}h{}' {style}/>\n", self.corner.0, self.y(value), CHART.0);
    }

    /// Where several intervals share a pixel, the highest is drawn, so that no peak is hidden.
    fn line(&self, points: &[Point], value: impl Fn(&Point) -> Option<f64>) -> String {
        let per_pixel = points.len().div_ceil(CHART.0 as usize).max(1);
        let step = |(index, chunk): (usize, &[Point])| {
            let y = self.y(chunk.iter().filter_map(&value).reduce(f64::max)?);
            let [from, to] = [0, chunk.len()].map(|more| {
                self.corner.0 + CHART.0 * (index * per_pixel + more) as f64 / points.len() as f64
            });
            Some(if to - from > 2.0 {
                format!("{from:.1},{y:.1} {to:.1},{y:.1} ")
            } else {
                format!("{to:.1},{y:.1} ")
            })
        };
        points.chunks(per_pixel).enumerate().filter_map(step).collect()
    }

    /// The first run is drawn last, and so on top.
    fn lines(&mut self, runs: &[&[Point]], value: impl Fn(&Point) -> Option<f64>) {
        for (index, points) in runs.iter().enumerate().rev() {
            let (line, colour) = (self.line(points, &value), COLOURS[index % COLOURS.len()]);
            *self.svg += &format!(
                "<polyline points='{line}' fill='none' stroke='{colour}' stroke-linejoin='round'/>\n"
            );
        }
    }
}

pub fn draw(settings: &Settings, runs: &[(String, Outcome)]) -> String {
    let pipelines = runs.first().map_or(&[][..], |(_, outcome)| &outcome.pipelines);
    let mut svg = String::new();
    let legend = runs.iter().map(|(name, _)| name.as_str()).zip(COLOURS.into_iter().cycle());
    let legend: Vec<_> = legend.chain([("CPU used", USED), ("objective", OBJECTIVE)]).collect();
    for (index, (name, colour)) in legend.iter().enumerate() {
        let (x, y) = (
            CORNER.0 + (index % LEGEND_ENTRIES_PER_LINE) as f64 * 148.0,
            CORNER.1 + (index / LEGEND_ENTRIES_PER_LINE) as f64 * 18.0,
        );
        svg += &format!(
            "<path d='M{x} {}h18' stroke='{colour}' stroke-width='4'/>{}",
            y - 4.0,
            text(x + 23.0, y, "", name)
        );
    }
    let shown = if pipelines.len() > MOST_ROWS {
        format!(", the first {MOST_ROWS} of {} pipelines", pipelines.len())
    } else {
        String::new()
    };
    svg += &text(
        CORNER.0,
        18.0,
        "font-size='14' font-weight='bold'",
        &format!("Simulated, in hours from the start{shown}"),
    );
    let top = CORNER.1 + legend.len().div_ceil(LEGEND_ENTRIES_PER_LINE) as f64 * 18.0 + 20.0;
    for (row, pipeline) in pipelines.iter().take(MOST_ROWS).enumerate() {
        let all: Vec<&[Point]> = runs.iter().map(|(_, outcome)| &outcome.pipelines[row].points[..]).collect();
        let corner = (CORNER.0, top + row as f64 * CELL.1);
        draw_cpu(&mut svg, corner, settings, &pipeline.name, &all);
        draw_latency(&mut svg, (corner.0 + CELL.0, corner.1), settings, &pipeline.name, &all);
    }
    let (width, height) = (2.0 * CELL.0 + 12.0, top + pipelines.len().min(MOST_ROWS) as f64 * CELL.1 - 24.0);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='11' fill='#222'>\n<rect width='100%' height='100%' fill='white'/>\n{svg}</svg>\n"
    )
}

fn draw_cpu(svg: &mut String, corner: (f64, f64), settings: &Settings, name: &str, runs: &[&[Point]]) {
    // A limit far above any use leaves the chart, so that the rest can be read.
    let highest = |value: fn(&Point) -> f64| runs.iter().copied().flatten().map(value).fold(100.0, f64::max);
    let most = (1.05 * highest(|point| point.limit_millicores))
        .min(2.0 * highest(|point| point.used_millicores).max(150.0));
    let (step, scale) = (round_up(most / 5.0), |millicores: f64| millicores / most);
    let mut chart = Chart { svg, corner, scale: &scale };
    let ticks = (0..=(most / step) as u32)
        .map(|tick| f64::from(tick) * step)
        .map(|tick| (tick, format!("{tick:.0}m")));
    chart.frame(&format!("{name}: CPU limits"), settings.duration, ticks);
    let (used, floor) = (chart.line(runs[0], |point| Some(point.used_millicores)), corner.1 + CHART.1);
    *chart.svg += &format!(
        "<polygon points='{},{floor} {used}{},{floor}' fill='{USED}'/>\n",
        corner.0,
        corner.0 + CHART.0
    );
    chart.lines(runs, |point| Some(point.limit_millicores));
}

fn draw_latency(svg: &mut String, corner: (f64, f64), settings: &Settings, name: &str, runs: &[&[Point]]) {
    // Each p95 is drawn relative to its own objective, on the scale of the first.
    let objective = runs[0]
        .iter()
        .find_map(|point| point.p95_and_objective)
        .map_or(settings.slo, |(_, objective)| objective);
    let scale = |seconds: f64| 0.5 + (seconds / objective).log10() / 4.0;
    let mut chart = Chart { svg, corner, scale: &scale };
    let ticks =
        [0.01, 0.1, 1.0, 10.0, 100.0].map(|factor| (factor * objective, show_duration(factor * objective)));
    chart.frame(&format!("{name}: p95 latency"), settings.duration, ticks.into_iter());
    chart.lines(runs, |point| point.p95_and_objective.map(|(p95, own)| p95 / own * objective));
    chart.rule(objective, &format!("stroke='{OBJECTIVE}' stroke-dasharray='5 3'"));
}
