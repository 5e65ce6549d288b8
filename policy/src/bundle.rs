//! The public keys that capabilities are verified with: a JWK set with a rising serial.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ed25519_dalek::VerifyingKey;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use crate::identity::is_label;
use crate::{Reason, Rejection, text, words};

/// Always holds exactly one signing key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "JwkSet", into = "JwkSet")]
pub struct Bundle {
    serial: u64,
    keys: Vec<Key>,
    revoked: Vec<KeyId>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Key {
    id: KeyId,
    public: VerifyingKey,
    state: KeyState,
}

impl Bundle {
    pub fn new(
        serial: u64,
        keys: impl IntoIterator<Item = (VerifyingKey, KeyState)>,
        revoked: Vec<KeyId>,
    ) -> Result<Self, BadBundle> {
        let keys = keys.into_iter().map(|(public, state)| Key { id: KeyId::of(&public), public, state });
        let mut keys: Vec<_> =
            keys.filter(|key| key.state != KeyState::Revoked && !revoked.contains(&key.id)).collect();
        // The signing key comes first, since every request looks it up.
        keys.sort_by_key(|key| key.state);
        match keys.iter().filter(|key| key.state == KeyState::Signing).count() {
            1 => Ok(Self { serial, keys, revoked }),
            _ => Err(BadBundle::NoSigningKey),
        }
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn key(&self, id: &KeyId) -> Result<&VerifyingKey, Rejection> {
        match self.keys.iter().find(|key| key.id == *id) {
            Some(key) => Ok(&key.public),
            None if self.revoked.contains(id) => Err(Rejection::KeyRevoked),
            None => Err(Reason::UnknownKey.into()),
        }
    }

    /// Whether `self` may take the place of `held`.
    pub fn succeeds(&self, held: &Self) -> Result<(), BadBundle> {
        if self.serial > held.serial || self == held {
            Ok(())
        } else {
            Err(BadBundle::Older { offered: self.serial, held: held.serial })
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadBundle {
    #[error("the bundle does not hold exactly one signing key")]
    NoSigningKey,
    #[error("key {0} is not an Ed25519 public key with that id")]
    BadKey(KeyId),
    #[error("the bundle's serial {offered} is not above {held}, which is in use")]
    Older { offered: u64, held: u64 },
}

words! {
    pub enum KeyState {
        Signing = "signing",
        Next = "next",
        Retiring = "retiring",
        Revoked = "revoked",
    }
}

text! {
    /// The first eight bytes of a public key's SHA-256, in hexadecimal.
    pub struct KeyId: "a key id (16 hexadecimal digits)", |text| {
        (text.len() == 16 && is_label(text, 16)).then(|| text.to_ascii_lowercase())
    }
}

impl KeyId {
    pub fn of(key: &VerifyingKey) -> Self {
        Self(Sha256::digest(key.as_bytes()).iter().take(8).map(|byte| format!("{byte:02x}")).collect::<String>().into())
    }
}

/// A bundle as it is published (RFC 7517 and RFC 8037).
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct JwkSet {
    pub serial: u64,
    pub keys: Vec<Jwk>,
    pub revoked: Vec<KeyId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Jwk {
    pub kty: String,
    pub crv: String,
    pub alg: String,
    #[serde(rename = "use")]
    pub usage: String,
    pub kid: KeyId,
    pub x: String,
    pub state: KeyState,
}

impl Jwk {
    fn public_key(&self) -> Option<VerifyingKey> {
        let key = VerifyingKey::try_from(URL_SAFE_NO_PAD.decode(&self.x).ok()?.as_slice()).ok()?;
        (self.kty == "OKP" && self.crv == "Ed25519" && KeyId::of(&key) == self.kid).then_some(key)
    }
}

impl TryFrom<JwkSet> for Bundle {
    type Error = BadBundle;

    fn try_from(set: JwkSet) -> Result<Self, BadBundle> {
        let keys = set.keys.into_iter().map(|jwk| Ok((jwk.public_key().ok_or(BadBundle::BadKey(jwk.kid))?, jwk.state)));
        Self::new(set.serial, keys.collect::<Result<Vec<_>, _>>()?, set.revoked)
    }
}

impl From<Bundle> for JwkSet {
    fn from(bundle: Bundle) -> Self {
        let keys = bundle.keys.into_iter().map(|key| Jwk {
            kty: "OKP".into(),
            crv: "Ed25519".into(),
            alg: "EdDSA".into(),
            usage: "sig".into(),
            kid: key.id,
            x: URL_SAFE_NO_PAD.encode(key.public.as_bytes()),
            state: key.state,
        });
        Self { serial: bundle.serial, keys: keys.collect(), revoked: bundle.revoked }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::{bundle, key};

    #[test]
    fn an_empty_or_corrupt_bundle_does_not_parse() {
        let good = JwkSet::from(bundle());
        assert_eq!(Bundle::try_from(good.clone()), Ok(bundle()));
        assert_eq!(Bundle::try_from(JwkSet { keys: Vec::new(), ..good.clone() }), Err(BadBundle::NoSigningKey));
        let mut swapped = good;
        swapped.keys[0].x = URL_SAFE_NO_PAD.encode(key(9).verifying_key().as_bytes());
        assert!(matches!(Bundle::try_from(swapped), Err(BadBundle::BadKey(_))));
    }

    #[test]
    fn only_a_higher_serial_replaces_a_bundle() {
        let with = |serial| Bundle::new(serial, [(key(3).verifying_key(), KeyState::Signing)], Vec::new()).unwrap();
        assert_eq!(with(2).succeeds(&bundle()), Ok(()));
        assert_eq!(bundle().succeeds(&bundle()), Ok(()));
        assert!(with(1).succeeds(&bundle()).is_err());
        assert!(with(0).succeeds(&bundle()).is_err());
    }
}
