//! `hatchway env`.

use std::collections::BTreeMap;

use anyhow::Result;
use hatchway_api::internal::path;
use hatchway_node::files;

use crate::connect;
use crate::print::Output;

pub fn run(output: Output) -> Result<()> {
    let (dir, running) = connect::running()?;
    // It takes the place of the system's certificates, so it holds those too.
    let bundle = running.ca.with_file_name("ca-bundle.pem");
    let (system, own) =
        (openssl_probe::probe().cert_file.map(|file| files::read_text(&file)), files::read_text(&running.ca)?);
    files::write(&bundle, (system.transpose()?.unwrap_or_default().replace(&own, "") + "\n" + &own).as_bytes())?;
    let variables = BTreeMap::from([
        ("HATCHWAY_DIR", std::path::absolute(dir)?.display().to_string()),
        ("E2B_API_KEY", files::read_secret(&running.api_key_file)?.expose().into()),
        ("E2B_DOMAIN", format!("{}:{}", running.domain, running.https.port())),
        // Not every resolver knows the names below `localhost`.
        ("E2B_API_URL", format!("{}{}", running.control, path::E2B)),
        ("E2B_SANDBOX_URL", format!("https://{}", connect::on_loopback(running.https))),
        ("SSL_CERT_FILE", bundle.display().to_string()),
        ("NODE_EXTRA_CA_CERTS", running.ca.display().to_string()),
    ]);
    output.show(&variables, |variables| {
        let lines = variables
            .iter()
            .map(|(name, value)| format!("export {name}={}", shlex::try_quote(value).unwrap_or_default()));
        lines.collect::<Vec<_>>().join("\n")
    })
}
