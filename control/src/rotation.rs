//! Rotates and revokes signing keys. Each step is one write, so a restart of control goes on from the last.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hatchway_api::event::EventKind;
use hatchway_api::internal::Change;
use hatchway_api::operator::{Keys, Rotation};
use hatchway_api::{Code, now};
use hatchway_node::metrics;
use hatchway_policy::bundle::KeyState;
use hatchway_policy::{KeyId, Time};
use prometheus::{IntCounterVec, IntGauge, register_int_counter_vec, register_int_gauge};

use crate::Control;
use crate::failure::{Outcome, fail, not_found};
use crate::keyring::{self, Keyring, MOST_RETIRING, Published};
use crate::store::{Audience, Db, Happening, Tx};

metrics! {
    KEY_CHANGES: IntCounterVec = register_int_counter_vec!(
        "hatchway_key_changes_total", "Keys rotated, rotated past a silent receiver, and revoked.", &["change"]
    );
    SIGNING_SINCE: IntGauge = register_int_gauge!(
        "hatchway_signing_key_since_timestamp_seconds", "When the signing key began to sign."
    );
    ROTATE_EVERY: IntGauge = register_int_gauge!(
        "hatchway_key_rotation_interval_seconds", "How long a key is meant to sign."
    );
}

const ROTATED: &str = "rotated";
const ROTATED_UNACKNOWLEDGED: &str = "rotated_unacknowledged";
const REVOKED: &str = "revoked";

pub async fn load(db: &mut Db) -> Result<Keyring> {
    db.unseal(keyring::SEALED).await?.context("the store holds no keys")
}

/// Saves the keys and sends their bundle to every receiver.
pub async fn publish(tx: &mut Tx<'_>, ring: &Keyring) -> Result<Published> {
    let published = ring.published()?;
    tx.seal(keyring::SEALED, ring).await?;
    tx.publish(|_| Change::Bundle(published.bundle.clone().into())).await?;
    Ok(published)
}

/// How the rotation stands, if one is under way.
async fn progress(db: &mut Db, ring: &Keyring, started: Time) -> Result<Option<Rotation>> {
    let Some((deadline, next)) = ring.rotation_deadline.zip(ring.in_state(KeyState::Next).next()) else {
        return Ok(None);
    };
    let mut rotation = Rotation { kid: next.kid.clone(), deadline, acknowledged: Vec::new(), silent: Vec::new() };
    for receiver in db.receivers("", u64::MAX).await? {
        if receiver.report.bundle_serial >= ring.next_since_serial {
            rotation.acknowledged.push(receiver.peer.name);
        } else if receiver.is_expected(started) {
            rotation.silent.push(receiver.peer.name);
        }
    }
    Ok(Some(rotation))
}

impl Control {
    pub async fn keys(&self) -> Outcome<Keys> {
        let mut db = self.store.read().await?;
        let ring = load(&mut db).await?;
        let mut keys: Vec<_> = ring.keys().cloned().collect();
        keys.sort_by_key(|key| (key.state, std::cmp::Reverse(key.since)));
        Ok(Keys { serial: ring.serial, keys, rotation: progress(&mut db, &ring, self.started).await? })
    }

    /// Does nothing if one is under way.
    pub async fn begin_rotation(&self, actor: &str) -> Outcome<()> {
        self.begin_rotation_from(actor, None).await
    }

    /// With `serial`, only if the keys are still as they were seen: another replica may have rotated them since.
    async fn begin_rotation_from(&self, actor: &str, serial: Option<u64>) -> Outcome<()> {
        let mut tx = self.store.write().await?;
        let mut ring = load(&mut tx).await?;
        if ring.in_state(KeyState::Retiring).count() >= MOST_RETIRING {
            return Err(fail(Code::OverLimit, format!("{MOST_RETIRING} keys are still retiring; wait two minutes")));
        }
        if ring.rotation_deadline.is_none() && serial.is_none_or(|seen| seen == ring.serial) {
            ring.rotation_deadline = Some(now() + self.settings.rotation_patience);
            tx.seal(keyring::SEALED, &ring).await?;
            tx.note(actor, Happening::new(EventKind::RotationBegan)).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Takes whichever steps are due.
    pub async fn advance_rotation(&self) -> Outcome<()> {
        let mut ring = load(&mut self.store.read().await?).await?;
        let since = ring.in_state(KeyState::Signing).next().map(|key| key.since).unwrap_or_default();
        SIGNING_SINCE.set(since.secs() as i64);
        ROTATE_EVERY.set(self.settings.rotate_every.as_secs() as i64);
        metrics::BUNDLE_SERIAL.set(ring.serial as i64);
        let counters = [ROTATED, ROTATED_UNACKNOWLEDGED].map(|change| KEY_CHANGES.with_label_values(&[change]));
        KEY_CHANGES.with_label_values(&[REVOKED]);

        let retiring = ring.in_state(KeyState::Retiring).count();
        if ring.rotation_deadline.is_none() && now() >= since + self.settings.rotate_every && retiring < MOST_RETIRING {
            self.begin_rotation_from("control", Some(ring.serial)).await?;
        } else if ring.rotation_deadline.is_none() && ring.drop_retired(now()).is_empty() {
            return Ok(());
        }

        let mut tx = self.store.write().await?;
        let mut ring = load(&mut tx).await?;
        let serial = ring.serial;
        for kid in ring.drop_retired(now()) {
            tx.note("control", Happening::new(EventKind::KeyDropped).about(kid)).await?;
        }
        let rotation = progress(&mut tx, &ring, self.started).await?;
        let rotation = rotation.filter(|rotation| rotation.silent.is_empty() || now() >= rotation.deadline);
        if let Some(rotation) = &rotation {
            ring.promote(now());
            tx.note("control", Happening::new(EventKind::KeyRotated).about(&rotation.kid)).await?;
        }
        if ring.serial != serial {
            self.commit_keys(tx, &ring).await?;
        }
        if let Some(Rotation { silent, .. }) = rotation {
            counters[usize::from(!silent.is_empty())].inc();
            if !silent.is_empty() {
                tracing::warn!(?silent, "rotated without these receivers, which will fetch the key when they meet it");
            }
        }
        Ok(())
    }

    /// Revokes one key, or all of them.
    pub async fn revoke_keys(&self, actor: &str, only: Option<&KeyId>) -> Outcome<()> {
        let mut tx = self.store.write().await?;
        let mut ring = load(&mut tx).await?;
        if let Some(kid) = only.filter(|kid| !ring.keys().any(|key| key.kid == **kid)) {
            return Err(not_found(format_args!("key {kid}")));
        }
        let revoked = ring.revoke(now(), |kid| only.is_none_or(|only| only == kid));
        for kid in &revoked {
            tx.note(actor, Happening::new(EventKind::KeyRevoked).about(kid)).await?;
        }
        self.commit_keys(tx, &ring).await?;
        KEY_CHANGES.with_label_values(&[REVOKED]).inc_by(revoked.len() as u64);
        Ok(())
    }

    async fn commit_keys(&self, mut tx: Tx<'_>, ring: &Keyring) -> Result<()> {
        let published = publish(&mut tx, ring).await?;
        tx.commit().await?;
        self.sign_with(published);
        Ok(())
    }

    /// Never returns. Takes up the keys that other replicas write.
    pub async fn follow_keys(&self) {
        let newer = |mut db: Db| async move {
            Ok(Some(load(&mut db).await?).filter(|ring| ring.serial > self.keys.load().bundle.serial()))
        };
        loop {
            let ring = self
                .store
                .wait_for([&Audience::All.topic(); 2].map(String::as_str), Duration::from_secs(5), newer)
                .await;
            match ring.and_then(|ring| ring.map(|ring| ring.published()).transpose()) {
                Ok(published) => published.into_iter().for_each(|published| self.sign_with(published)),
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
    }

    fn sign_with(&self, published: Published) {
        let published = Arc::new(published);
        self.keys
            .rcu(|held| Arc::clone(if held.bundle.serial() < published.bundle.serial() { &published } else { held }));
        metrics::BUNDLE_SERIAL.set(self.keys.load().bundle.serial() as i64);
    }
}
