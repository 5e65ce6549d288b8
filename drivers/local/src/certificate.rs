//! The proxy's public certificate. `up` stands in for the operator, who would bring one.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use hatchway_api::now;
use hatchway_api::secret::random_hex;
use hatchway_node::files;
use hatchway_node::identity::{certified_key, expiry, new_key};
use rcgen::*;

use crate::directory::Directory;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Makes one unless a good one is there, and returns its authority's certificate. The authority's key is thrown away,
/// so trusting it trusts this one certificate.
pub fn ensure(directory: &Directory, domain: &str) -> Result<String> {
    let [authority_file, certificate_file, key_file] =
        ["ca.pem", "cert.pem", "key.pem"].map(|file| directory.tls(file));
    let expires = || expiry(&certified_key(&files::read_text(&certificate_file)?, &files::read_text(&key_file)?)?);
    if expires().is_ok_and(|expires| expires > now() + 60 * DAY) {
        return Ok(files::read_text(&authority_file).unwrap_or_default());
    }

    let params = |names: Vec<String>, subject: &str| {
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, subject);
        params.not_before = (SystemTime::now() - DAY).into();
        params.not_after = (SystemTime::now() + 390 * DAY).into();
        anyhow::Ok(params)
    };
    let mut authority = params(Vec::new(), &format!("Hatchway up {}", random_hex(4)))?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, new_key()?)?;

    let names = [&format!("*.{domain}"), domain, "localhost", "127.0.0.1", "::1"];
    let (mut leaf, key) = (params(names.map(String::from).into(), domain)?, new_key()?);
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    files::write(&authority_file, authority.pem().as_bytes())?;
    files::write(&key_file, key.serialize_pem().as_bytes())?;
    files::write(&certificate_file, leaf.signed_by(&key, &authority)?.pem().as_bytes())?;
    Ok(authority.pem())
}
