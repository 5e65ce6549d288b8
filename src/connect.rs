//! Finds control and the proxies: a deployment's through variables, or else a running `up`'s through its directory.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use hatchway_client::transport::{also_trusting, trusting};
use hatchway_client::{Client, Proxies};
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
            let (_, running) = running()?;
            (running.control, Some(running.ca), key.map_or_else(|| files::read_secret(&running.api_key_file), Ok)?)
        }
    };
    Ok(Client::new(&url, ca.map(|ca| files::read_text(&ca)).transpose()?.as_deref(), &key)?)
}

pub fn running() -> Result<(PathBuf, Running)> {
    let dir = up_dir(None)?;
    let absent = || format!("no `hatchway up` is running in {}; start one, or set {DIR} or {URL}", dir.display());
    let running = Running::find(&dir)?.with_context(absent)?;
    Ok((dir, running))
}

pub async fn proxies(client: &Client) -> Result<Proxies> {
    if variable(URL).is_some() {
        let (domain, ca) =
            (client.ingress().await?.domain, variable(CA).map(|ca| files::read_text(ca.as_ref())).transpose()?);
        return Ok(Proxies { domain, address: None, tls: also_trusting(ca.as_deref())? });
    }
    let (_, Running { https, domain, ca, .. }) = running()?;
    let tls = trusting(Some(&files::read_text(&ca)?))?;
    Ok(Proxies { domain: format!("{domain}:{}", https.port()), address: Some(on_loopback(https)), tls })
}

/// The scheme and the domain of a link. Under `up` it is plain HTTP, so that there is no certificate to trust.
pub async fn browsers_way(client: &Client) -> Result<(&'static str, String)> {
    match variable(URL) {
        Some(_) => Ok(("https", client.ingress().await?.domain)),
        None => running().map(|(_, running)| ("http", format!("{}:{}", running.domain, running.http.port()))),
    }
}

/// Where to connect, to what listens at `address`.
pub fn on_loopback(address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() { ([127, 0, 0, 1], address.port()).into() } else { address }
}

pub fn up_dir(given: Option<PathBuf>) -> Result<PathBuf> {
    let state = || Some(etcetera::choose_base_strategy().ok()?.state_dir()?.join("hatchway"));
    let dir = given.or_else(|| variable(DIR).map(PathBuf::from)).or_else(state);
    dir.with_context(|| format!("there is no home directory; set {DIR}"))
}

fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
