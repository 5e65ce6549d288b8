//! `hatchway explain`.

use std::io::{IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use hatchway_api::Secret;
use hatchway_api::operator::{Check, ExplainRequest};
use hatchway_client::Client;

use super::token::Target;
use crate::print::{self, Output, or_dash};

/// The credential comes on standard input, so that it is in no process's arguments and no shell's history.
pub async fn run(target: Target, client: &Client, output: Output) -> Result<()> {
    let mut text = String::new();
    let read = if std::io::stdin().is_terminal() {
        eprint!("Token or capability: ");
        std::io::stdin().read_line(&mut text)
    } else {
        std::io::stdin().take(64 * 1024).read_to_string(&mut text)
    };
    read.context("cannot read standard input")?;
    let credential = Secret::from(text.as_str());
    ensure!(!credential.expose().is_empty(), "standard input is empty; give it a token or a capability");

    let explanation = client.explain(&target.id, &ExplainRequest { credential, purpose: target.purpose() }).await?;
    output.show(&explanation, |explanation| {
        let row = |Check { check, verdict, reason, detail }| [check, verdict, or_dash(reason), detail];
        let table = print::table(["check", "verdict", "reason", "detail"], explanation.checks.iter().cloned().map(row));
        format!(
            "{table}\n\nA request with it is {}.",
            if explanation.admitted { "admitted" } else { "not admitted now" }
        )
    })
}
