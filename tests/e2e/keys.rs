//! Rotating and revoking signing keys while requests flow.

use std::time::Duration;

use hatchway_api::operator::Keys;
use hatchway_api::peer::ReceiverRole;
use hatchway_policy::bundle::{JwkSet, KeyState};
use hatchway_policy::{KeyId, Protocol, Rejection};
use hatchway_testkit::load::Load;
use hatchway_testkit::process::{Signal, signal};
use hatchway_testkit::web::{BOTH, close_code, echo};
use hatchway_testkit::{Up, found, until};
use hatchway_tunnel::open::Verdict;
use serde_json::json;

use crate::bypass::{self, OPENED, Worker};
use crate::switch::Switched;
use crate::{at_once, up, up_with};
use hatchway_testkit::manual::Manual;

fn key(keys: &Keys, state: KeyState) -> KeyId {
    keys.keys.iter().find(|key| key.state == state).unwrap().kid.clone()
}

async fn signing(up: &Up) -> KeyId {
    key(&up.operator.keys().await.unwrap(), KeyState::Signing)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_hundred_rotations_and_ten_revocations_fail_no_request_and_drop_no_stream() {
    let up = up().await;
    let app = up.app("keyed").await;
    let (_second, listening) = up.second_proxy().await;
    let load = Load::default();
    for (visitor, version) in [app.visitor.clone(), app.visitor.through(listening.0["https"])].iter().zip(BOTH) {
        load.requests(visitor.connect(version).await, "keyed");
        load.websocket(visitor, 1000, Duration::from_millis(5)).await;
        load.events(visitor, version).await;
    }
    for round in 1..=100 {
        let next = key(&up.operator.keys().await.unwrap(), KeyState::Next);
        assert_eq!(up.json(&["keys", "rotate"]).await["keys"][0]["kid"], next.as_str());
        // A new token and a new tunnel, so that the key of now is used at both hops.
        let fresh = up.reach("keyed", [app.port, 0], Default::default()).await.visitor;
        fresh.websocket().await;
        if round % 10 == 0 {
            up.say(&["keys", "revoke", if round % 20 == 0 { "--all" } else { next.as_str() }]).await;
            fresh.websocket().await;
            load.progress().await;
        }
    }
    assert_eq!(load.finish().await, [""; 0]);
    assert_eq!(up.metric("control", "hatchway_key_changes_total", &["\"rotated\""]).await, 100.0);
}

#[tokio::test]
async fn a_revoked_keys_capability_is_refused_at_both_hops_though_it_was_cached_as_verified() {
    let up = up().await;
    let app = up.app("cached").await;
    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    let direct = Worker::find(&up, "worker-1").await.as_proxy(&proxy).await;
    let pinned = app.pinned(Protocol::Http).await;
    let at_netgtw = async || direct.open(&app.id, &pinned.credential, app.purpose(Protocol::Http)).await;
    let (mut presented, mut holder) =
        (app.pinned(Protocol::Websocket).await.websocket().await, app.visitor.websocket().await);
    assert_eq!((pinned.get("/").await.generation(), at_netgtw().await), (1, OPENED));

    let (kid, revoked) = (signing(&up).await, std::time::Instant::now());
    up.operator.revoke_key(&kid).await.unwrap();
    at_once(until("both refuse it", async || {
        at_netgtw().await == Verdict::Rejected(Rejection::KeyRevoked)
            && pinned.get("/").await.outcome() == (401, "unauthorized")
    }))
    .await;
    assert_eq!(at_once(close_code(&mut presented)).await, Some(1008));
    println!("refused at both hops, and its stream closed, {:?} after the call", revoked.elapsed());
    assert_eq!(up.metric("proxy", "hatchway_admissions_total", &["key_revoked"]).await.min(1.0), 1.0);
    echo(&mut holder, "noticed nothing").await.unwrap();
    assert_eq!(app.visitor.get("/").await.generation(), 1);
}

#[tokio::test]
async fn a_token_holder_notices_nothing_when_netgtw_hears_of_a_revocation_first() {
    let up = up().await;
    let app = up.app("first").await;
    let proxy = Switched::start(&up, ReceiverRole::Proxy, "deaf").await;
    let visitor = app.visitor.through(proxy.listening.0["https"]);
    visitor.websocket().await;
    proxy.cut_feed();
    let serial = up.operator.replace_keys().await.unwrap().serial as f64;
    until("netgtw has heard", async || up.metric("worker-1", "hatchway_key_bundle_serial", &[]).await == serial).await;
    echo(&mut visitor.websocket().await, "hello").await.unwrap();
    assert_eq!(up.metric("worker-1", "hatchway_admissions_total", &["key_revoked"]).await, 1.0);
    assert_eq!(
        proxy.metric("hatchway_key_bundle_serial", &[]).await,
        serial,
        "it fetched the key that it did not know"
    );
}

#[tokio::test]
async fn a_rotation_names_a_frozen_receiver_and_waits_for_it_only_so_long() {
    let up = up_with(&[("ROTATION_PATIENCE", "5s")]).await;
    let app = up.app("patient").await;
    signal(up.part("worker-1").pid, Signal::SIGSTOP);
    // It already holds the key that this one promotes.
    up.say(&["keys", "rotate"]).await;
    let (before, mut command) = (signing(&up).await, tokio::process::Command::from(up.command(&["keys", "rotate"])));
    let (output, ()) = tokio::join!(command.output(), async {
        let waiting = async || up.operator.keys().await.unwrap().rotation.filter(|rotation| rotation.silent.len() == 1);
        assert_eq!(found("it waits for one", waiting).await.silent[0].as_str(), "worker-1");
        assert_eq!(signing(&up).await, before);
    });
    let said = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(
        said.contains("proxy holds") && said.contains("worker-2 holds") && said.contains("worker-1 stayed silent"),
        "{said}"
    );
    assert_ne!(signing(&up).await, before);
    assert_eq!(up.metric("control", "hatchway_key_changes_total", &["unacknowledged"]).await, 1.0);
    signal(up.part("worker-1").pid, Signal::SIGCONT);
    assert_eq!(app.visitor.get("/").await.generation(), 1);
}

#[tokio::test]
async fn a_receiver_that_was_offline_catches_up_with_rotations_and_revocations() {
    let up = up_with(&[("ROTATION_PATIENCE", "200ms")]).await;
    let flags = up.receiver_flags(ReceiverRole::Proxy, "away").await;
    let app = up.app("caught").await;
    let old = app.pinned(Protocol::Http).await;
    drop(up.start_part("proxy", &flags).await);
    up.operator.revoke_key(&signing(&up).await).await.unwrap();
    for _ in 0..3 {
        up.say(&["keys", "rotate"]).await;
    }
    let (_back, listening) = up.start_part("proxy", &flags).await;
    assert_eq!(app.visitor.through(listening.0["https"]).get("/").await.generation(), 1);
    assert_eq!(old.through(listening.0["https"]).get("/").await.outcome(), (401, "unauthorized"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rotation_goes_on_from_wherever_control_is_killed() {
    let up = up_with(&[("ROTATION_PATIENCE", "10m")]).await;
    let app = up.app("resumed").await;
    let load = Load::default();
    load.requests(app.visitor.connect(BOTH[0]).await, "resumed");
    load.websocket(&app.visitor, 1000, Duration::from_millis(5)).await;
    load.progress().await;
    let keys = async || found("control answers", async || up.operator.keys().await.ok()).await;
    let kill = async || {
        up.end_part("control", Signal::SIGKILL).await;
        keys().await
    };

    // With the next key published and not yet held by everyone.
    let laggard = Switched::start(&up, ReceiverRole::Netgtw, "laggard").await;
    laggard.cut_off();
    up.operator.revoke_key(&key(&keys().await, KeyState::Next)).await.unwrap();
    let (old, next) = (signing(&up).await, key(&kill().await, KeyState::Next));
    let pinned = app.pinned(Protocol::Http).await;
    // While it waits.
    up.operator.rotate_keys().await.unwrap();
    let after = kill().await;
    assert_eq!((key(&after, KeyState::Signing), after.rotation.unwrap().kid), (old.clone(), next.clone()));
    // As the last acknowledgement arrives.
    laggard.heal();
    kill().await;
    until("the next key signs", async || key(&keys().await, KeyState::Signing) == next).await;
    // With the old key retiring.
    let after = kill().await;
    assert_eq!((key(&after, KeyState::Signing), key(&after, KeyState::Retiring), after.keys.len()), (next, old, 4));
    until("the old key's capability is good", async || pinned.get("/").await.status == 200).await;

    // And at whatever instant follows the call.
    for delay in [0, 1, 2, 4] {
        let before = keys().await;
        let (asked, _) = tokio::join!(up.operator.rotate_keys(), async {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            kill().await
        });
        let after =
            found("no rotation is under way", async || Some(keys().await).filter(|keys| keys.rotation.is_none())).await;
        let rotated = key(&after, KeyState::Signing) == key(&before, KeyState::Next);
        assert!(rotated || (asked.is_err() && after.serial == before.serial), "{before:?} became {after:?}");
    }
    assert_eq!(load.finish().await, [""; 0]);
}

#[tokio::test]
async fn keys_rotate_on_a_schedule() {
    let up = up_with(&[("ROTATE_EVERY", "1s")]).await;
    until("three have retired", async || up.operator.keys().await.unwrap().keys.len() >= 5).await;
    let bundle = up.operator.bundle().await.unwrap();
    assert_eq!(
        [bundle.keys[0].state, bundle.keys[1].state, bundle.keys[2].state],
        [KeyState::Signing, KeyState::Next, KeyState::Retiring]
    );
}

#[tokio::test]
async fn an_old_empty_or_corrupt_bundle_leaves_the_last_good_one_serving() {
    let up = up().await;
    let manual = Manual::create(&up, "steady").await;
    let _launch = manual.launch(&up, "worker-1").await;
    let old = up.operator.bundle().await.unwrap();
    up.operator.replace_keys().await.unwrap();
    up.say(&["keys", "rotate"]).await;
    let good = up.operator.bundle().await.unwrap();
    until("all have it", async || {
        up.operator.receivers().await.unwrap().iter().all(|it| it.report.bundle_serial == good.serial)
    })
    .await;
    let mut corrupt = JwkSet { serial: 99, ..good.clone() };
    corrupt.keys[0].x = old.keys[0].x.clone();

    // Control publishes no such thing, so it is written straight into its feed.
    sqlx::any::install_default_drivers();
    let store = sqlx::AnyPool::connect(
        &up.database.clone().unwrap_or(format!("sqlite://{}", up.path("up/control/control.db").display())),
    )
    .await
    .unwrap();
    let bad = [json!(old), json!({ "serial": 99, "keys": [], "revoked": [] }), json!(corrupt), json!("nonsense")];
    for (count, bundle) in (1..).zip(bad) {
        let entry = json!({ "written": hatchway_api::now(), "change": { "bundle": bundle } }).to_string();
        let mut write = store.begin().await.unwrap();
        sqlx::query("UPDATE store SET position = position + 1").execute(&mut *write).await.unwrap();
        let publish = "UPDATE feed SET doc = $1, position = (SELECT position FROM store) WHERE subject = 'bundle'";
        sqlx::query(publish).bind(entry).execute(&mut *write).await.unwrap();
        write.commit().await.unwrap();
        up.say(&["policy", "set"]).await;
        for part in ["proxy", "worker-1"] {
            let refused = async || up.metric(part, "hatchway_updates_refused_total", &["bundle"]).await;
            until("it is refused", async || refused().await == f64::from(count)).await;
            assert_eq!(up.metric(part, "hatchway_key_bundle_serial", &[]).await, good.serial as f64);
            assert_eq!(up.log(part).matches("refused a key bundle").count(), count as usize);
        }
        manual.app.pinned(Protocol::Websocket).await.websocket().await;
    }
}
