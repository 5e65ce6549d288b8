//! The public certificate, from the operator's files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hatchway_client::transport::tls_server;
use hatchway_node::identity::{LiveCertificate, certified_key, expiry};
use hatchway_node::{files, metrics};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::Settings;

/// The files are read, and not watched, so that it makes no difference how they are replaced.
const READ_EVERY: Duration = Duration::from_secs(1);

pub fn acceptor(settings: &Settings) -> Result<TlsAcceptor> {
    let paths = [settings.cert_file.clone(), settings.key_file.clone()];
    let texts = read(&paths)?;
    let live = LiveCertificate::new(parse(&paths, &texts)?);
    let mut tls = tls_server().with_no_client_auth().with_cert_resolver(live.clone());
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    tls.ticketer = rustls::crypto::aws_lc_rs::Ticketer::new()?;
    let refusals = metrics::refused_updates("certificate");

    let mut seen = Ok(texts);
    std::thread::Builder::new().name("certificate".into()).spawn(move || {
        loop {
            std::thread::sleep(READ_EVERY);
            let found = read(&paths).map_err(|error| format!("{error:#}"));
            if found == seen {
                continue;
            }
            match found.clone().and_then(|texts| parse(&paths, &texts).map_err(|error| format!("{error:#}"))) {
                Ok(certified) => {
                    live.replace(certified);
                    tracing::info!("loaded a new public certificate");
                }
                Err(error) => {
                    refusals.inc();
                    tracing::warn!(error, "refused a public certificate; the last good one still serves");
                }
            }
            seen = found;
        }
    })?;
    Ok(TlsAcceptor::from(Arc::new(tls)))
}

fn read([certificate, key]: &[PathBuf; 2]) -> Result<[String; 2]> {
    Ok([files::read_text(certificate)?, files::read_text(key)?])
}

fn parse(paths: &[PathBuf; 2], [certificate, key]: &[String; 2]) -> Result<CertifiedKey> {
    let [certificate_path, key_path] = paths.each_ref().map(|path| Path::display(path));
    let parsed = certified_key(certificate, key).and_then(|certified| Ok((expiry(&certified)?, certified)));
    let (expires, certified) = parsed.with_context(|| format!("cannot use {certificate_path} with {key_path}"))?;
    metrics::set_certificate_expiry("public", expires);
    Ok(certified)
}
