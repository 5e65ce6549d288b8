//! Capabilities and key bundles.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ed25519_dalek::{Signer, SigningKey};
use hatchway_policy::bundle::{JwkSet, KeyState};
use hatchway_policy::examples::{self, execution, http, key, now};
use hatchway_policy::{Bundle, KeyId, Signed};

static GENUINE: LazyLock<Signed> = LazyLock::new(|| examples::signed(execution(7), http(80)));
static KEYS: LazyLock<(SigningKey, Bundle)> = LazyLock::new(|| (key(1), examples::bundle()));

/// An input with a line break is a header and claims, which are signed so that what follows the signature's check is
/// reached too. Any other is a capability as a client presents it.
pub fn capability(input: &[u8]) -> bool {
    let (Ok(text), (key, bundle)) = (str::from_utf8(input), &*KEYS) else { return false };
    let Some((header, claims)) = text.split_once('\n') else {
        let is_taken = Signed::verify(text, bundle).is_ok();
        assert_eq!(is_taken, text == GENUINE.text());
        return is_taken;
    };
    let message = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
    let text = format!("{message}.{}", URL_SAFE_NO_PAD.encode(key.sign(message.as_bytes()).to_bytes()));
    let Ok(signed) = Signed::verify(&text, bundle) else { return false };
    let Ok(valid) = signed.check(bundle, now()) else { return false };
    let [issued, expires, now] = [valid.claims().iat, valid.claims().exp, now().secs()].map(i128::from);
    assert!((0..=120).contains(&(expires - issued)) && issued <= now + 15 && now <= expires + 15);
    true
}

pub fn capabilities() -> Vec<Vec<u8>> {
    let parts: Vec<_> = GENUINE.text().split('.').take(2).map(|part| URL_SAFE_NO_PAD.decode(part).unwrap()).collect();
    vec![GENUINE.text().into(), parts.join(&b'\n')]
}

pub fn bundle(input: &[u8]) -> bool {
    let Ok(bundle) = serde_json::from_slice::<Bundle>(input) else { return false };
    let set = JwkSet::from(bundle.clone());
    assert_eq!(set.keys.iter().filter(|key| key.state == KeyState::Signing).count(), 1);
    assert!(set.revoked.iter().all(|id| bundle.key(id).is_err()));
    assert!(set.keys.iter().all(|key| KeyId::of(bundle.key(&key.kid).unwrap()) == key.kid));
    crate::round_trips::<Bundle>(input)
}

pub fn bundles() -> Vec<Vec<u8>> {
    let revoked = vec![KeyId::of(&key(3).verifying_key())];
    let set = JwkSet { revoked, ..examples::bundle().into() };
    vec![serde_json::to_vec(&set).unwrap()]
}
