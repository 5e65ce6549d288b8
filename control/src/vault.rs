//! Encrypts what the store must not hold in the clear, under a secret that is kept outside it.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hatchway_api::Secret;
use hatchway_api::secret::random;
use zeroize::Zeroizing;

#[derive(Clone)]
pub struct Vault(std::sync::Arc<LessSafeKey>);

impl Vault {
    pub fn new(secret: &Secret) -> Result<Self> {
        ensure!(secret.expose().len() >= 32, "the secret is under 32 characters; make one with `openssl rand -hex 32`");
        let material = Salt::new(HKDF_SHA256, b"hatchway store").extract(secret.expose().as_bytes());
        Ok(Self(LessSafeKey::new(UnboundKey::from(material.expand(&[], &AES_256_GCM_SIV)?)).into()))
    }

    /// What is sealed under one `name` opens under no other.
    pub fn seal(&self, name: &str, plain: &[u8]) -> Result<String> {
        let nonce = random::<NONCE_LEN>();
        let mut sealed = plain.to_vec();
        self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut sealed)?;
        Ok(STANDARD.encode([&nonce[..], &sealed].concat()))
    }

    pub fn open(&self, name: &str, sealed: &str) -> Result<Zeroizing<Vec<u8>>> {
        let mut sealed = Zeroizing::new(STANDARD.decode(sealed)?);
        let (nonce, sealed) = sealed.split_first_chunk_mut().context("it is cut short")?;
        let plain = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), sealed);
        Ok(Zeroizing::new(plain.ok().context("the secret is not the one that the store is encrypted under")?.to_vec()))
    }
}
