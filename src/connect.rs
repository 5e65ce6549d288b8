//! Finds control: a deployment's through variables, or else a running `up`'s through its directory.

use std::path::PathBuf;

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use hatchway_client::Client;
use hatchway_local::Running;
use hatchway_node::files;

const DIR: &str = "HATCHWAY_DIR";
const URL: &str = "HATCHWAY_URL";
const API_KEY: &str = "HATCHWAY_API_KEY";
const CA: &str = "HATCHWAY_CA";
pub const VARIABLES: &[&str] = &[DIR, URL, API_KEY, CA];

pub fn client() -> Result<Client> {
    let key = variable(API_KEY).map(|key| key.as_str().into());
    let (url, ca, key) = match variable(URL) {
        Some(url) => {
            (url, variable(CA).map(PathBuf::from), key.with_context(|| format!("{URL} is set, so set {API_KEY} too"))?)
        }
        None => {
            let dir = up_dir(None)?;
            let running = Running::find(&dir)?.with_context(|| {
                format!("no `hatchway up` is running in {}; start one, or set {DIR} or {URL}", dir.display())
            })?;
            (running.control, Some(running.ca), key.map_or_else(|| files::read_secret(&running.api_key_file), Ok)?)
        }
    };
    Ok(Client::new(&url, ca.map(|ca| files::read_text(&ca)).transpose()?.as_deref(), &key)?)
}

pub fn up_dir(given: Option<PathBuf>) -> Result<PathBuf> {
    let state = || Some(etcetera::choose_base_strategy().ok()?.state_dir()?.join("hatchway"));
    let dir = given.or_else(|| variable(DIR).map(PathBuf::from)).or_else(state);
    dir.with_context(|| format!("there is no home directory; set {DIR}"))
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
