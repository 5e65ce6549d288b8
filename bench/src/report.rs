//! Tables and a plot, printed and put in the manual.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};

use crate::arena::{Contender, Sample};
use crate::quantile;

pub struct Row {
    pub work: String,
    pub unit: &'static str,
    /// For the ratio.
    pub target: f64,
    /// Each contender's rounds.
    pub samples: Vec<Vec<Sample>>,
}

impl Row {
    /// Over 1 is better than nginx. It is taken within each round, since a machine's speed drifts between them.
    fn ratio(&self, contender: usize) -> f64 {
        let rounds = self.samples[1].iter().zip(self.samples[contender].iter().cycle());
        quantile(&rounds.map(|(nginx, own)| nginx.whole() / own.whole()).collect::<Vec<_>>(), 0.5)
    }

    fn cell(&self, contender: usize) -> String {
        let all: Vec<_> = self.samples[contender].iter().map(Sample::whole).collect();
        let [median, least, greatest] = [0.5, 0.0, 1.0].map(|share| figure(quantile(&all, share)));
        if all.len() > 1 && contender < 2 { format!("{median} ({least}–{greatest})") } else { median }
    }

    /// Hatchway's, by role.
    fn parts(&self) -> String {
        let part = |role| self.samples[0].iter().map(|sample| sample.0.get(role).copied()).collect::<Option<Vec<_>>>();
        let parts = ["proxy", "netgtw", "guest"].map(|role| Some(figure(quantile(&part(role)?, 0.5))));
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub fn print(&self, contenders: &[Contender]) {
        let cells =
            contenders.iter().enumerate().map(|(at, contender)| format!("{} {}", contender.name, self.cell(at)));
        let cells = cells.collect::<Vec<_>>().join("; ");
        println!("{:.2} of {}  {}, {}: {cells}  [{}]", self.ratio(0), self.target, self.work, self.unit, self.parts());
    }
}

/// To three figures, or to a whole number.
pub fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 99.95) + usize::from(value < 9.995))
}

pub fn table<Cells: IntoIterator<Item = String>>(head: &[&str], rows: impl IntoIterator<Item = Cells>) -> String {
    let mut text = format!("| {} |\n{}|\n", head.join(" | "), "|---".repeat(head.len()));
    for cells in rows {
        _ = writeln!(text, "| {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
    }
    text
}

pub fn comparison(rows: &[Row], contenders: &[Contender]) -> String {
    let names = contenders.iter().map(|contender| contender.name);
    let head: Vec<_> =
        ["work", "in", "ratio", "target"].into_iter().chain(names).chain(["proxy, netgtw, guest"]).collect();
    let cells = |row: &Row| {
        let bold = if row.ratio(0) >= row.target { "**" } else { "" };
        let first =
            [row.work.clone(), row.unit.into(), format!("{bold}{:.2}{bold}", row.ratio(0)), row.target.to_string()];
        first.into_iter().chain((0..contenders.len()).map(|at| row.cell(at))).chain([row.parts()]).collect::<Vec<_>>()
    };
    table(&head, rows.iter().map(cells))
}

/// A bar for Hatchway's ratio in each row, and marks for the target and the other peers.
pub fn plot(rows: &[Row], contenders: &[Contender]) -> String {
    const COLOURS: [&str; 4] = ["#2563eb", "#555", "#d97706", "#059669"];
    let (x, bottom) = (|ratio: f64| 350.0 + 110.0 * ratio.min(4.0), 60 + 24 * rows.len());
    let text = |x: f64, y: usize, anchor: &str, colour: &str, text: &str| {
        format!(r#"<text x="{x:.0}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
    };
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 {}" font-family="sans-serif" font-size="13">"#,
            bottom + 30
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(10.0, 22, "start", "black", "Times as good as nginx with Lua"),
        text(350.0, 22, "start", COLOURS[0], "■ Hatchway"),
        text(450.0, 22, "start", "black", "| target"),
    ];
    for (at, contender) in contenders.iter().enumerate().skip(2) {
        parts.push(text(220.0 + 155.0 * at as f64, 22, "start", COLOURS[at], &format!("● {}", contender.name)));
    }
    for ratio in [0.0, 1.0, 2.0, 3.0, 4.0] {
        let colour = if ratio == 1.0 { COLOURS[1] } else { "#ddd" };
        parts.push(format!(r#"<path d="M{} 45V{bottom}" stroke="{colour}"/>"#, x(ratio)));
        parts.push(text(x(ratio), bottom + 18, "middle", "black", &ratio.to_string()));
    }
    for (y, row) in (62..).step_by(24).zip(rows) {
        parts.push(text(340.0, y + 4, "end", "black", &row.work));
        parts.push(format!(r#"<path d="M350 {y}H{:.0}" stroke="{}" stroke-width="14"/>"#, x(row.ratio(0)), COLOURS[0]));
        parts.push(format!(r#"<path d="M{:.0} {}v20" stroke="black" stroke-width="2"/>"#, x(row.target), y - 10));
        for (at, colour) in COLOURS.iter().enumerate().take(contenders.len()).skip(2) {
            parts.push(format!(
                r#"<circle cx="{:.0}" cy="{y}" r="4" fill="{colour}" stroke="white"/>"#,
                x(row.ratio(at))
            ));
        }
        parts.push(text(840.0, y + 4, "end", COLOURS[0], &format!("{:.2}", row.ratio(0))));
    }
    parts.join("\n") + "\n</svg>\n"
}

/// Puts `table` in the manual, in place of the one that follows the comment with `name`.
pub fn publish(docs: &Path, name: &str, table: &str) -> Result<()> {
    let (path, mark) = (docs.join("performance.md"), format!("<!-- {name} -->\n"));
    let page = std::fs::read_to_string(&path)?;
    let (before, rest) = page.split_once(&mark).with_context(|| format!("{} has no {mark}", path.display()))?;
    let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
    Ok(std::fs::write(path, format!("{before}{mark}{table}{after}"))?)
}
