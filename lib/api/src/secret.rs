//! Unguessable strings, and the digests that they are stored and looked up by.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hatchway_policy::Uid;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::Sha256;
use utoipa::ToSchema;

pub const TOKEN_PREFIX: &str = "hwt_";
pub const API_KEY_PREFIX: &str = "hwk_";
pub const JOIN_PREFIX: &str = "hwj_";
pub const STORE_PREFIX: &str = "hws_";
pub const WEBHOOK_PREFIX: &str = "whsec_";
/// How a JWS begins.
const CAPABILITY_PREFIX: &str = "eyJ";

/// Prints as nothing, so that it cannot slip into a log.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Secret(String);

impl Secret {
    /// The prefix, then 256 random bits.
    pub fn generate(prefix: &str) -> Self {
        Self::from_bits(prefix, &random::<32>())
    }

    pub fn from_bits(prefix: &str, bits: &[u8]) -> Self {
        Self(format!("{prefix}{}", URL_SAFE_NO_PAD.encode(bits)))
    }

    /// Whether `text` could have come from [`Secret::generate`].
    pub fn has_form(prefix: &str, text: &[u8]) -> bool {
        text.strip_prefix(prefix.as_bytes()).is_some_and(|rest| rest.len() == 43)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.0.as_bytes())
    }
}

impl From<&str> for Secret {
    /// Drops what an editor or a shell puts around a value.
    fn from(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim().to_owned())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(…)")
    }
}

/// The SHA-256 of a credential.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(credential: &[u8]) -> Self {
        Self(<Sha256 as sha2::Digest>::digest(credential).into())
    }

    pub fn to_text(self) -> String {
        URL_SAFE_NO_PAD.encode(self.0)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Digest(…)")
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_text())
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = URL_SAFE_NO_PAD.decode(String::deserialize(deserializer)?).ok();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or_else(|| serde::de::Error::custom("not a digest"))
    }
}

/// For an error that quotes its input, which may be a secret that was put in the wrong place.
pub fn redact(text: &str) -> String {
    let prefixes = [TOKEN_PREFIX, API_KEY_PREFIX, JOIN_PREFIX, STORE_PREFIX, WEBHOOK_PREFIX, CAPABILITY_PREFIX];
    let is_outside = |each: char| !each.is_ascii_alphanumeric() && !"_-.+/=".contains(each);
    let words = text.split_inclusive(is_outside).map(|word| {
        match prefixes.iter().filter_map(|prefix| word.find(prefix)).min() {
            Some(start) => format!("{}(a secret){}", &word[..start], word.trim_start_matches(|each| !is_outside(each))),
            None => word.to_owned(),
        }
    });
    words.collect()
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// Up to 16 random bytes, in hexadecimal.
pub fn random_hex(bytes: usize) -> String {
    let mut hex = format!("{:032x}", u128::from_ne_bytes(random()));
    hex.truncate(2 * bytes);
    hex
}

/// A public id that is never given twice.
pub fn fresh_uid(prefix: &str) -> Uid {
    format!("{prefix}{}", random_hex(10)).parse().expect("a label")
}
