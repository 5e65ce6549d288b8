//! The signing keys, and the steps of their lives. Pure: `rotation` decides when, and saves the result.

use std::time::Duration;

use anyhow::{Context, Result};
use ed25519_dalek::SigningKey;
use hatchway_api::operator::Key;
use hatchway_api::secret::random;
use hatchway_policy::bundle::KeyState;
use hatchway_policy::capability::{LIFE, SKEW};
use hatchway_policy::{Bundle, KeyId, Time};
use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

/// Its name among the sealed documents.
pub const SEALED: &str = "keys";
/// Until the last capability that a key signed has expired on the slowest clock allowed.
const RETIRING_FOR: Duration = LIFE.saturating_add(SKEW).saturating_add(SKEW);
/// A revoked key that is forgotten is unknown, and so still refused.
const REVOKED_KEPT: usize = 256;
pub const MOST_RETIRING: usize = 512;

#[derive(Clone, Serialize, Deserialize)]
pub struct Keyring {
    pub serial: u64,
    keys: Vec<StoredKey>,
    /// The first bundle that held the next key.
    pub next_since_serial: u64,
    /// While a rotation is under way, when it stops waiting for silent receivers.
    pub rotation_deadline: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
struct StoredKey {
    about: Key,
    /// Zeroes once it is revoked.
    seed: [u8; 32],
}

/// What control signs with and publishes.
pub struct Published {
    pub signing: SigningKey,
    pub bundle: Bundle,
}

impl Keyring {
    pub fn generate(now: Time) -> Self {
        let mut ring = Self { serial: 0, keys: Vec::new(), next_since_serial: 0, rotation_deadline: None };
        ring.refill(now);
        ring
    }

    pub fn published(&self) -> Result<Published> {
        let (revoked, live): (Vec<_>, Vec<_>) = self.keys.iter().partition(|key| key.about.state == KeyState::Revoked);
        let public = live.iter().map(|key| (SigningKey::from_bytes(&key.seed).verifying_key(), key.about.state));
        let bundle = Bundle::new(self.serial, public, revoked.iter().map(|key| key.about.kid.clone()).collect())?;
        let signing = live.iter().find(|key| key.about.state == KeyState::Signing).context("no signing key")?;
        Ok(Published { signing: SigningKey::from_bytes(&signing.seed), bundle })
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.keys.iter().map(|key| &key.about)
    }

    pub fn in_state(&self, state: KeyState) -> impl Iterator<Item = &Key> {
        self.keys().filter(move |key| key.state == state)
    }

    /// The next key signs, and the one that signed retires.
    pub fn promote(&mut self, now: Time) {
        self.change(now, |key| key.state == KeyState::Signing, KeyState::Retiring);
        self.refill(now);
    }

    /// Returns the keys that it revoked. If the signing key is one, the next takes its place at once.
    pub fn revoke(&mut self, now: Time, chosen: impl Fn(&KeyId) -> bool) -> Vec<KeyId> {
        let revoked = self.change(now, |key| key.state != KeyState::Revoked && chosen(&key.kid), KeyState::Revoked);
        if !revoked.is_empty() {
            self.keys.iter_mut().filter(|key| key.about.state == KeyState::Revoked).for_each(|key| key.seed.zeroize());
            self.keys.sort_by_key(|key| (key.about.state, std::cmp::Reverse(key.about.since)));
            self.keys.truncate(self.keys.len() - self.in_state(KeyState::Revoked).count().saturating_sub(REVOKED_KEPT));
            self.refill(now);
        }
        revoked
    }

    /// Returns the keys that it dropped.
    pub fn drop_retired(&mut self, now: Time) -> Vec<KeyId> {
        let over = |key: &mut StoredKey| key.about.state == KeyState::Retiring && now >= key.about.since + RETIRING_FOR;
        let dropped: Vec<_> = self.keys.extract_if(.., over).map(|key| key.about.kid.clone()).collect();
        self.serial += u64::from(!dropped.is_empty());
        dropped
    }

    /// Makes a new bundle, with a signing key and a next one.
    fn refill(&mut self, now: Time) {
        self.serial += 1;
        loop {
            if self.in_state(KeyState::Next).next().is_none() {
                let seed = random();
                let kid = KeyId::of(&SigningKey::from_bytes(&seed).verifying_key());
                self.keys.push(StoredKey { about: Key { kid, state: KeyState::Next, since: now }, seed });
                self.next_since_serial = self.serial;
            }
            if self.in_state(KeyState::Signing).next().is_some() {
                return;
            }
            self.change(now, |key| key.state == KeyState::Next, KeyState::Signing);
            self.rotation_deadline = None;
        }
    }

    fn change(&mut self, now: Time, chosen: impl Fn(&Key) -> bool, state: KeyState) -> Vec<KeyId> {
        let keys = self.keys.iter_mut().map(|key| &mut key.about).filter(|key| chosen(key));
        keys.map(|key| {
            (key.state, key.since) = (state, now);
            key.kid.clone()
        })
        .collect()
    }
}

impl Drop for StoredKey {
    fn drop(&mut self) {
        self.seed.zeroize();
    }
}

#[cfg(test)]
mod tests {
    use hatchway_policy::Rejection;
    use hatchway_policy::examples::now;

    use super::*;

    fn kid(ring: &Keyring, state: KeyState) -> KeyId {
        ring.in_state(state).next().unwrap().kid.clone()
    }

    #[test]
    fn a_retiring_key_is_dropped_only_when_its_last_capability_has_expired() {
        let mut ring = Keyring::generate(now());
        let (old, next) = (kid(&ring, KeyState::Signing), kid(&ring, KeyState::Next));
        ring.promote(now());
        assert_eq!(kid(&ring, KeyState::Signing), next);
        assert_eq!(ring.drop_retired(now() + LIFE + SKEW), []);
        assert!(ring.published().unwrap().bundle.key(&old).is_ok());
        let serial = ring.serial;
        assert_eq!(ring.drop_retired(now() + RETIRING_FOR), std::slice::from_ref(&old));
        assert!(ring.serial > serial && ring.published().unwrap().bundle.key(&old).is_err());
    }

    #[test]
    fn replacing_all_keys_keeps_none_and_the_revoked_list_is_bounded() {
        let mut ring = Keyring::generate(now());
        for round in 0..200 {
            let before: Vec<_> = [KeyState::Signing, KeyState::Next].map(|state| kid(&ring, state)).into();
            assert_eq!(ring.revoke(now() + Duration::from_secs(round), |_| true).len(), 2);
            let bundle = ring.published().unwrap().bundle;
            assert!(before.iter().all(|kid| bundle.key(kid) == Err(Rejection::KeyRevoked)));
        }
        assert_eq!(ring.keys().count(), REVOKED_KEPT + 2);
    }
}
