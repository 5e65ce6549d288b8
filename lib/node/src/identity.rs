//! A receiver's certificate from control's authority, and the mutual TLS that it is used in.

use std::sync::Arc;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use hatchway_api::Secret;
use hatchway_api::internal::Certified;
use hatchway_api::peer::Peer;
use hatchway_client::transport::{provider, tls_client, tls_server};
use hatchway_policy::Time;
use rcgen::{CertificateParams, KeyPair};
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, CommonState, RootCertStore, ServerConfig, SignatureScheme};
use serde::{Deserialize, Serialize};
use x509_parser::extensions::GeneralName;

/// What `identity.json` holds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub certified: Certified,
    /// In PEM.
    pub key: Secret,
    pub ca_der: Vec<u8>,
}

impl Identity {
    pub fn certified_key(&self) -> Result<CertifiedKey> {
        certified_key(&self.certified.certificate, self.key.expose())
    }
}

/// P-256, which is several times quicker than rcgen's own choice.
pub fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

/// A new private key and a request to certify it, both in PEM.
pub fn key_and_request() -> Result<(Secret, String)> {
    let key = new_key()?;
    Ok((key.serialize_pem().as_str().into(), CertificateParams::default().serialize_request(&key)?.pem()?))
}

/// Fails unless the key is the first certificate's.
pub fn certified_key(chain_pem: &str, key_pem: &str) -> Result<CertifiedKey> {
    let [chain, key] = [chain_pem, key_pem].map(str::as_bytes);
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>().context("the certificate is not PEM")?;
    anyhow::ensure!(!chain.is_empty(), "the certificate file holds no PEM certificate");
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("the key file holds no unencrypted PEM private key")?;
    CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => anyhow::anyhow!("the key does not belong to the certificate"),
        _ => {
            anyhow::anyhow!("the key is not RSA of 2,048 bits or more, ECDSA or Ed25519, or the certificate is damaged")
        }
    })
}

/// When the first certificate of a chain expires.
pub fn expiry(certified: &CertifiedKey) -> Result<Time> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certified.end_entity_cert()?)?;
    Ok(Time::from_secs(certificate.validity().not_after.timestamp().try_into()?))
}

/// A certificate that can be replaced while it is in use.
#[derive(Debug)]
pub struct LiveCertificate(ArcSwap<CertifiedKey>);

impl LiveCertificate {
    pub fn new(certified: CertifiedKey) -> Arc<Self> {
        Arc::new(Self(ArcSwap::from_pointee(certified)))
    }

    pub fn replace(&self, certified: CertifiedKey) {
        self.0.store(Arc::new(certified));
    }
}

impl ResolvesServerCert for LiveCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

impl ResolvesClientCert for LiveCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

pub fn roots(ca_der: &[u8]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add(ca_der.into()).context("control's CA certificate is not valid")?;
    Ok(Arc::new(roots))
}

pub fn client_config(roots: Arc<RootCertStore>, own: Arc<LiveCertificate>) -> ClientConfig {
    let mut config = tls_client().with_root_certificates(roots).with_client_cert_resolver(own);
    // A resumed session would skip the check of the certificates' expiry.
    config.resumption = Resumption::disabled();
    config
}

/// Whether a client may come without a certificate.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Anonymous {
    Allowed,
    Refused,
}

pub fn server_config(
    roots: Arc<RootCertStore>,
    own: Arc<LiveCertificate>,
    anonymous: Anonymous,
) -> Result<ServerConfig> {
    let mut verifier = WebPkiClientVerifier::builder_with_provider(roots, provider());
    if anonymous == Anonymous::Allowed {
        verifier = verifier.allow_unauthenticated();
    }
    let mut config = tls_server().with_client_cert_verifier(verifier.build()?).with_cert_resolver(own);
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// Who the verified certificate of a connection's other end says it is.
pub fn peer_of(connection: &CommonState) -> Option<Peer> {
    let (_, certificate) = x509_parser::parse_x509_certificate(connection.peer_certificates()?.first()?).ok()?;
    match certificate.subject_alternative_name().ok()??.value.general_names[..] {
        [GeneralName::DNSName(name)] => Peer::from_dns_name(name),
        _ => None,
    }
}
