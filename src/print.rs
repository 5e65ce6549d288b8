//! Results, for a person or for a script.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::Result;
use comfy_table::Table;
use hatchway_api::{Secret, now};
use hatchway_policy::Time;
use indicatif::ProgressBar;
use serde::Serialize;

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Output {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Output {
    pub fn show<T: Serialize>(self, result: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        line(if self.json { serde_json::to_string(result)? } else { for_people(result) })
    }

    /// The secret alone goes to standard output, so that a shell can capture it.
    pub fn issued(self, result: &impl Serialize, secret: &Secret, about: String) -> Result<()> {
        self.show(result, |_| {
            eprintln!("{about}");
            secret.expose().into()
        })
    }

    /// For a command whose only result is that `id` is now `state`.
    pub fn done(self, id: impl Display, state: &str) -> Result<()> {
        self.show(&serde_json::json!({ "id": id.to_string(), "state": state }), |_| format!("{id} is {state}"))
    }
}

/// A reader that has gone, such as `head`, is no error.
pub fn line(text: impl Display) -> Result<()> {
    is_read(text).map(drop)
}

/// Prints a line. False if its reader has gone.
pub fn is_read(text: impl Display) -> Result<bool> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}

/// Others' text, with nothing in it that a terminal would act on.
pub fn plain(text: &str) -> String {
    text.chars().map(|each| if each.is_control() { ' ' } else { each }).collect()
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns(std::iter::once(header.map(str::to_uppercase)).chain(rows))
}

pub fn fields<const N: usize>(fields: [(&str, String); N]) -> String {
    columns(fields.map(|(name, value)| [name.to_owned(), value]))
}

fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// `absent` is what no list at all means.
pub fn list<T: Display>(items: Option<impl IntoIterator<Item = T>>, absent: &str) -> String {
    let Some(items) = items else { return absent.into() };
    let text = items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" ");
    if text.is_empty() { "none".into() } else { text }
}

/// As `in 59m` or `3h ago`.
pub fn relative(time: Time) -> String {
    let seconds = (now().since(time).max(time.since(now())) + Duration::from_millis(500)).as_secs();
    let span = match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    };
    if time > now() { format!("in {span}") } else { format!("{span} ago") }
}

/// Shown only on a terminal, and cleared when it is dropped.
pub fn spinner(message: impl Into<String>) -> ProgressBar {
    let spinner =
        ProgressBar::new_spinner().with_message(message.into()).with_finish(indicatif::ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}
