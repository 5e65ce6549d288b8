//! One set of settings from three sources. A flag wins over a `HATCHWAY_*` variable, and that over the TOML file.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgMatches, Command, value_parser};

const CONFIG: &str = "config";

/// Parses `args` for `command`, in which the subcommands named in `parts` also take variables and a file.
/// `other_variables` are those that something else reads.
pub fn parse(mut command: Command, parts: &[&str], other_variables: &[&str], args: &[OsString]) -> Result<ArgMatches> {
    for part in parts {
        command = command.mut_subcommand(part, with_sources);
    }
    let first_look = command.clone().ignore_errors(true).try_get_matches_from(args);
    if let Some((part, given)) = first_look.as_ref().ok().and_then(ArgMatches::subcommand)
        && parts.contains(&part)
    {
        refuse_unknown_variables(&command, other_variables)?;
        if let Some(path) = given.get_one::<PathBuf>(CONFIG) {
            let defaults = read_file(path, command.find_subcommand(part).context("no such part")?)
                .with_context(|| format!("cannot use the settings in {}", path.display()))?;
            command = command.mut_subcommand(part, |part| {
                defaults
                    .into_iter()
                    .fold(part, |part, (id, values)| part.mut_arg(id, |arg| arg.required(false).default_values(values)))
            });
        }
    }
    Ok(command.try_get_matches_from(args)?)
}

fn with_sources(part: Command) -> Command {
    let config = Arg::new(CONFIG).long(CONFIG).value_name("FILE").value_parser(value_parser!(PathBuf));
    part.arg(config.help("A TOML file whose keys are these flags' names")).mut_args(|arg| match arg.get_long() {
        Some(long) => {
            let variable = format!("HATCHWAY_{}", long.to_uppercase().replace('-', "_"));
            arg.env(variable).hide_env_values(true)
        }
        None => arg,
    })
}

/// A variable of another part's is let be, so that one environment can serve several.
fn refuse_unknown_variables(command: &Command, others: &[&str]) -> Result<()> {
    let known: HashSet<_> =
        command.get_subcommands().flat_map(Command::get_arguments).filter_map(Arg::get_env).collect();
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("HATCHWAY_") && !known.contains(&*name) && !others.contains(&&*text) {
            bail!("{text} is not a setting; --help lists them");
        }
    }
    Ok(())
}

fn read_file(path: &Path, part: &Command) -> Result<Vec<(clap::Id, Vec<String>)>> {
    let text = std::fs::read_to_string(path)?;
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow::anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    let setting = |(key, value): (String, toml::Value)| {
        let long = key.replace('_', "-");
        let arg = part.get_arguments().find(|arg| arg.get_long() == Some(&long) && long != CONFIG);
        let arg = arg.with_context(|| format!("`{key}` is not a setting; --help lists them"))?;
        let values = match value {
            toml::Value::Array(values) => values,
            value => vec![value],
        };
        let values = values.iter().map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        Ok((arg.get_id().clone(), values.collect()))
    };
    table.into_iter().map(setting).collect()
}

/// Reads `90s`, `5m` or `1h 30m`, up to ten years.
pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(span) if span <= Duration::from_secs(3660 * 24 * 3600) => Ok(span),
        Ok(_) => Err("it is over ten years".into()),
        Err(_) => Err("it needs a number and a unit, as in 30s, 5m or 1h".into()),
    }
}
