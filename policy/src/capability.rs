//! A capability: one execution and one purpose, signed by control as a compact JWS.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Bundle, Execution, KeyId, Purpose, Reason, Rejection, Time};

/// The longest that a capability may claim to live.
pub const LIFE: Duration = Duration::from_secs(120);
/// How far two clocks may differ.
pub const SKEW: Duration = Duration::from_secs(15);
/// Well above the longest capability that control can sign.
pub const MAX_LENGTH: usize = 2048;

const ALGORITHM: &str = "EdDSA";
const TYPE: &str = "hatchway+jwt";

/// The claims. They prove nothing until they come inside a [`Valid`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capability {
    pub execution: Execution,
    pub purpose: Purpose,
    pub iat: u64,
    pub exp: u64,
}

impl Capability {
    pub fn new(execution: Execution, purpose: Purpose, now: Time) -> Self {
        Self { execution, purpose, iat: now.secs(), exp: (now + LIFE).secs() }
    }

    pub fn expires(&self) -> Time {
        Time::from_secs(self.exp)
    }

    pub fn sign(&self, key: &SigningKey) -> String {
        let header = Header { alg: ALGORITHM.into(), typ: TYPE.into(), kid: KeyId::of(&key.verifying_key()) };
        let message = format!("{}.{}", encode(&header), encode(self));
        let signature = URL_SAFE_NO_PAD.encode(key.sign(message.as_bytes()).to_bytes());
        format!("{message}.{signature}")
    }
}

/// A capability whose signature was checked. This is all that a cache may keep: it admits nothing by itself.
#[derive(Debug, Clone)]
pub struct Signed {
    claims: Capability,
    text: Box<str>,
    kid: KeyId,
    key: [u8; 32],
}

impl Signed {
    pub fn verify(text: &str, bundle: &Bundle) -> Result<Self, Rejection> {
        if text.len() > MAX_LENGTH {
            return Err(Reason::Malformed.into());
        }
        let (message, signature) = text.rsplit_once('.').ok_or(Reason::Malformed)?;
        let (header, claims) = message.split_once('.').ok_or(Reason::Malformed)?;
        let header: Header = decode(header)?;
        if header.alg != ALGORITHM || header.typ != TYPE {
            return Err(Reason::Malformed.into());
        }
        let key: &VerifyingKey = bundle.key(&header.kid)?;
        let signature = URL_SAFE_NO_PAD.decode(signature).map_err(|_| Reason::Signature)?;
        let signature = Signature::from_slice(&signature).map_err(|_| Reason::Signature)?;
        key.verify_strict(message.as_bytes(), &signature).map_err(|_| Reason::Signature)?;
        Ok(Self { claims: decode(claims)?, text: text.into(), kid: header.kid, key: key.to_bytes() })
    }

    /// The checks that no cache may save: the key's state and the time.
    pub fn check(&self, bundle: &Bundle, now: Time) -> Result<Valid<'_>, Rejection> {
        if *bundle.key(&self.kid)?.as_bytes() != self.key {
            return Err(Reason::UnknownKey.into());
        }
        let (issued, expires) = (Time::from_secs(self.claims.iat), self.claims.expires());
        if expires < issued || expires.since(issued) > LIFE {
            Err(Reason::Lifetime.into())
        } else if issued > now + SKEW {
            Err(Reason::NotYetValid.into())
        } else if now > expires + SKEW {
            Err(Reason::Expired.into())
        } else {
            Ok(Valid(self))
        }
    }

    pub fn claims(&self) -> &Capability {
        &self.claims
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn kid(&self) -> &KeyId {
        &self.kid
    }
}

/// A capability that is good now, under the bundle of now.
#[derive(Debug, Clone, Copy)]
pub struct Valid<'a>(&'a Signed);

impl<'a> Valid<'a> {
    pub fn claims(self) -> &'a Capability {
        &self.0.claims
    }
}

/// Whether `text` begins as a capability does, and not as anyone else's JWT.
pub fn has_form(text: &[u8]) -> bool {
    let header = text.split(|byte| *byte == b'.').next().and_then(|header| str::from_utf8(header).ok());
    header.and_then(|header| decode::<Header>(header).ok()).is_some_and(|header| header.typ == TYPE)
}

/// Any other member, such as `crit` or `jwk`, makes the capability malformed.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    alg: String,
    typ: String,
    kid: KeyId,
}

fn encode(part: &impl Serialize) -> String {
    URL_SAFE_NO_PAD.encode(serde_json::to_vec(part).expect("plain data serialises"))
}

fn decode<T: DeserializeOwned>(part: &str) -> Result<T, Reason> {
    let json = URL_SAFE_NO_PAD.decode(part).map_err(|_| Reason::Malformed)?;
    serde_json::from_slice(&json).map_err(|_| Reason::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bundle::KeyState;
    use crate::examples::{bundle, execution, http, key, now};

    fn claims() -> Capability {
        Capability::new(execution(7), http(80), now())
    }

    fn verdict(text: &str, at: Time) -> Result<(), Rejection> {
        Signed::verify(text, &bundle())?.check(&bundle(), at).map(drop)
    }

    #[test]
    fn good_until_fifteen_seconds_past_expiry() {
        let text = claims().sign(&key(1));
        let tick = Duration::from_millis(1);
        assert_eq!(verdict(&text, now() + LIFE + SKEW), Ok(()));
        assert_eq!(verdict(&text, now() + LIFE + SKEW + tick), Err(Reason::Expired.into()));
        assert_eq!(verdict(&text, now() - SKEW), Ok(()));
        assert_eq!(verdict(&text, now() - SKEW - tick), Err(Reason::NotYetValid.into()));
    }

    #[test]
    fn a_long_life_is_refused_even_when_signed() {
        for exp in [claims().exp + 1, claims().iat - 1, u64::MAX] {
            assert_eq!(verdict(&Capability { exp, ..claims() }.sign(&key(1)), now()), Err(Reason::Lifetime.into()));
        }
    }

    #[test]
    fn the_token_cannot_choose_its_algorithm() {
        for alg in ["none", "HS256", "ES256"] {
            let header = Header { alg: alg.into(), typ: TYPE.into(), kid: KeyId::of(&key(1).verifying_key()) };
            let message = format!("{}.{}", encode(&header), encode(&claims()));
            let signature = URL_SAFE_NO_PAD.encode(key(1).sign(message.as_bytes()).to_bytes());
            assert_eq!(verdict(&format!("{message}.{signature}"), now()), Err(Reason::Malformed.into()));
        }
    }

    #[test]
    fn no_changed_byte_passes() {
        let text = claims().sign(&key(1));
        for at in 0..text.len() {
            let mut changed = text.clone().into_bytes();
            changed[at] = if changed[at] == b'A' { b'B' } else { b'A' };
            assert!(verdict(&String::from_utf8(changed).unwrap(), now()).is_err(), "byte {at}");
        }
    }

    #[test]
    fn a_weak_key_verifies_nothing() {
        // The neutral point as key and as R, with S = 0, passes lax verification for every message.
        let mut neutral = [0; 64];
        neutral[0] = 1;
        let weak = VerifyingKey::from_bytes(neutral[..32].try_into().unwrap()).unwrap();
        let bundle = Bundle::new(1, [(weak, KeyState::Signing)], Vec::new()).unwrap();
        let header = Header { alg: ALGORITHM.into(), typ: TYPE.into(), kid: KeyId::of(&weak) };
        let text = format!("{}.{}.{}", encode(&header), encode(&claims()), URL_SAFE_NO_PAD.encode(neutral));
        assert_eq!(Signed::verify(&text, &bundle).unwrap_err(), Reason::Signature.into());
    }

    #[test]
    fn a_cached_signature_does_not_outlive_its_key() {
        let signed = Signed::verify(&claims().sign(&key(1)), &bundle()).unwrap();
        let others = [(key(2).verifying_key(), KeyState::Signing)];
        let revoked = Bundle::new(2, others, vec![signed.kid().clone()]).unwrap();
        assert_eq!(signed.check(&revoked, now()).unwrap_err(), Rejection::KeyRevoked);
        let dropped = Bundle::new(2, others, Vec::new()).unwrap();
        assert_eq!(signed.check(&dropped, now()).unwrap_err(), Reason::UnknownKey.into());
    }
}
