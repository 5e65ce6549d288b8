//! The private certificate authority.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hatchway_api::internal::Certified;
use hatchway_api::peer::{CONTROL_NAME, Peer};
use hatchway_api::secret::random_hex;
use hatchway_api::{Secret, now};
use hatchway_node::identity::{certified_key, new_key};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::*;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

/// Its name among the sealed documents.
pub const SEALED: &str = "ca";
const LIFE: Duration = Duration::from_secs(20 * 365 * 24 * 3600);
/// For clocks that are behind control's.
const BACKDATED: Duration = Duration::from_secs(3600);

#[derive(Serialize, Deserialize)]
pub struct StoredAuthority {
    certificate: String,
    key: Secret,
}

impl StoredAuthority {
    pub fn generate() -> Result<Self> {
        let mut params = params(Vec::new(), &format!("Hatchway control {}", random_hex(4)), LIFE)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = new_key()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem().as_str().into() })
    }
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub pem: String,
    pub der: Vec<u8>,
}

impl Authority {
    pub fn new(stored: StoredAuthority) -> Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(&stored.certificate, KeyPair::from_pem(stored.key.expose())?)?;
        let der = CertificateDer::from_pem_slice(stored.certificate.as_bytes())?.to_vec();
        Ok(Self { issuer, pem: stored.certificate, der })
    }

    /// Takes the public key from the request, and nothing else.
    pub fn certify(&self, peer: &Peer, request_pem: &str, life: Duration) -> Result<Certified> {
        let request =
            CertificateSigningRequestParams::from_pem(request_pem).context("request: not a signing request")?;
        let certificate = self.sign(vec![peer.dns_name()], &request.public_key, life, vec![ClientAuth, ServerAuth])?;
        Ok(Certified { peer: peer.clone(), certificate, renew_at: now() + life / 2, expires: now() + life })
    }

    pub fn certify_control(&self, host_names: &[String], life: Duration) -> Result<CertifiedKey> {
        let given = host_names.iter().map(|name| name.trim().to_ascii_lowercase());
        let names = [CONTROL_NAME, "localhost", "127.0.0.1", "::1"].map(String::from).into_iter().chain(given);
        let key = new_key()?;
        certified_key(&self.sign(names.collect(), &key, life, vec![ServerAuth])?, &key.serialize_pem())
    }

    fn sign(
        &self,
        names: Vec<String>,
        key: &impl PublicKeyData,
        life: Duration,
        usages: Vec<ExtendedKeyUsagePurpose>,
    ) -> Result<String> {
        let mut params = params(names, "Hatchway", life)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = usages;
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

fn params(names: Vec<String>, subject: &str, life: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, subject);
    params.not_before = (SystemTime::now() - BACKDATED).into();
    params.not_after = (SystemTime::now() + life).into();
    Ok(params)
}
