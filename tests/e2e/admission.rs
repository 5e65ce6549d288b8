//! Every check, at the proxy and at netgtw.

use std::time::Duration;

use ed25519_dalek::SigningKey;
use hatchway_api::execution::Rest;
use hatchway_api::now;
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::Action;
use hatchway_api::token::NewToken;
use hatchway_policy::examples::{http, one_field_wrong};
use hatchway_policy::{Access, Capability, Mismatch, Protocol, Purpose, Reason, Rejection};
use hatchway_testkit::process::{Signal, is_alive, signal};
use hatchway_testkit::web::{BOTH, full};
use hatchway_testkit::{App, until};
use hatchway_tunnel::open::Verdict;

use crate::bypass::{self, OPENED, Worker};
use crate::up;
use hatchway_testkit::manual::{Launch, Manual};

#[tokio::test]
async fn each_wrong_field_is_refused_by_the_proxy_and_by_netgtw_and_the_app_sees_nothing() {
    let up = up().await;
    let app = up.app("table").await;
    // So that there are generations on both sides of the right one.
    let sandbox = app.act(Action::Move).await;
    let worker = sandbox.worker.unwrap().to_string();
    let (key, asked) = (bypass::signing_key(&up).await, app.purpose(Protocol::Http));
    let right = Capability::new(sandbox.execution.unwrap(), asked, now());
    let with = |change: &dyn Fn(&mut Capability)| {
        let mut claims = right.clone();
        change(&mut claims);
        claims.sign(&key)
    };
    let issued = |at| Capability::new(right.execution.clone(), asked, at).sign(&key);
    let good = right.sign(&key);
    let other_signature = with(&|claims| claims.iat += 1).rsplit_once('.').unwrap().1.to_owned();

    let identities = one_field_wrong(&right.execution).into_iter();
    let mut table: Vec<(String, Rejection, &str)> =
        identities.map(|(wrong, why)| (with(&|claims| claims.execution = wrong.clone()), why, "manager")).collect();
    let purposes = [
        (Purpose::Control { access: Access::Exec }, Reason::Purpose),
        (http(app.second_port), Reason::Port),
        (app.purpose(Protocol::Websocket), Reason::Protocol),
    ];
    table.extend(purposes.map(|(purpose, why)| (with(&|claims| claims.purpose = purpose), why.into(), "gateway")));
    table.extend(
        [
            (issued(now() - Duration::from_secs(137)), Reason::Expired),
            (issued(now() + Duration::from_secs(3600)), Reason::NotYetValid),
            (with(&|claims| claims.exp += 1), Reason::Lifetime),
            (format!("{}.{other_signature}", good.rsplit_once('.').unwrap().0), Reason::Signature),
            (right.sign(&SigningKey::from_bytes(&[7; 32])), Reason::UnknownKey),
            ("nonsense".into(), Reason::Malformed),
        ]
        .map(|(capability, why)| (capability, why.into(), "manager")),
    );

    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    let direct = Worker::find(&up, &worker).await.as_proxy(&proxy).await;
    let verdicts = async |part: &str, labels: &[&str]| up.metric(part, "hatchway_admissions_total", labels).await;
    for (capability, why, checkpoint) in &table {
        let expected = match why {
            Rejection::RefreshRoute(_) => (409, "stale_execution"),
            Rejection::Deny(reason) if !reason.is_bad_credential() => (403, "forbidden"),
            _ => (401, "unauthorized"),
        };
        let reason = format!("reason=\"{}\"", why.reason());
        let before = (verdicts("proxy", &[&reason]).await, verdicts(&worker, &["manager"]).await);
        for version in BOTH {
            let reply = app.visitor.holding(capability).connect(version).await.get("/").await;
            assert_eq!(reply.outcome(), expected, "{why:?}");
        }
        assert_eq!(verdicts("proxy", &[&reason]).await, before.0 + 2.0, "{why:?}");
        assert_eq!(verdicts(&worker, &["manager"]).await, before.1, "the proxy passed on {why:?}");

        let before = verdicts(&worker, &[checkpoint, &reason]).await;
        assert_eq!(direct.open(&app.id, capability, asked).await, Verdict::Rejected(*why));
        assert_eq!(verdicts(&worker, &[checkpoint, &reason]).await, before + 1.0, "{why:?}");
    }

    // A capability that is right in itself, for a port that the profile does not open.
    let unlisted = with(&|claims| claims.purpose = http(9));
    assert_eq!(app.visitor.to_port(9).holding(&unlisted).get("/").await.outcome(), (403, "forbidden"));
    assert_eq!(direct.open(&app.id, &unlisted, http(9)).await, Verdict::Rejected(Reason::Profile.into()));

    assert_eq!(app.tally().await.connections, 0);
    assert_eq!(up.metric("proxy", "hatchway_route_repairs_total", &[]).await, 0.0);
    assert_eq!(app.visitor.holding(&good).get("/").await.text(), "table");
    assert_eq!(direct.open(&app.id, &good, asked).await, OPENED);
}

#[tokio::test]
async fn every_request_on_a_kept_alive_connection_is_checked() {
    let up = up().await;
    let (app, other) = (up.app("mine").await, up.app("other").await);
    let narrowed =
        async |new: NewToken| up.operator.create_token(&app.id, &new).await.unwrap().token.expose().to_owned();
    let table = [
        (String::new(), (401, "unauthorized")),
        (format!("hwt_{}", "A".repeat(43)), (401, "unauthorized")),
        (other.visitor.credential.clone(), (403, "forbidden")),
        (narrowed(NewToken { ports: Some(vec![app.second_port]), ..NewToken::default() }).await, (403, "forbidden")),
        (
            narrowed(NewToken { protocols: Some(vec![Protocol::Websocket]), ..NewToken::default() }).await,
            (403, "forbidden"),
        ),
    ];
    for version in BOTH {
        let mut connection = app.visitor.connect(version).await;
        for (credential, expected) in &table {
            assert_eq!(connection.get("/").await.text(), "mine");
            let mut request = connection.request("GET", "/");
            request.headers_mut().unwrap().insert("hatchway-token", credential.parse().unwrap());
            assert_eq!(connection.exchange(request, full("")).await.unwrap().outcome(), *expected);
        }
    }
    assert_eq!(app.tally().await.requests, 10);
    assert_eq!(other.tally().await.connections, 0);

    // Nothing tells a sandbox that does not exist from one that does.
    let mut nowhere = app.visitor.clone();
    nowhere.host = nowhere.host.replace("mine", "nowhere");
    for (credential, _) in &table[..3] {
        let (unknown, known) =
            (nowhere.holding(credential).get("/").await, app.visitor.holding(credential).get("/").await);
        assert_eq!((unknown.outcome(), &unknown.json()["detail"]), (known.outcome(), &known.json()["detail"]));
    }
    assert_eq!(app.visitor.to_port(49983).get("/").await.outcome(), (403, "forbidden"));
}

#[tokio::test]
async fn a_reused_name_inherits_no_credential() {
    let up = up().await;
    let first = up.app("reused").await;
    let pinned = first.pinned(Protocol::Http).await;
    assert_eq!((first.visitor.get("/").await.generation(), pinned.get("/").await.generation()), (1, 1));
    up.say(&["sandbox", "delete", "reused"]).await;
    let second = up.app("reused").await;
    up.say(&["sandbox", "update", "reused", "--port", &first.port.to_string(), "--port", &second.port.to_string()])
        .await;
    assert_eq!(second.visitor.get("/").await.generation(), 2);
    assert_eq!(first.visitor.get("/").await.outcome(), (401, "unauthorized"));
    assert_eq!(pinned.get("/").await.outcome(), (403, "forbidden"));
}

#[tokio::test]
async fn with_two_executions_alive_each_worker_admits_only_the_one_that_it_holds() {
    let up = up().await;
    let manual = Manual::create(&up, "twins").await;
    let (app, asked) = (&manual.app, manual.app.purpose(Protocol::Http));
    let seven = manual.launch(&up, "worker-1").await;
    while manual.register(&up, &seven, "worker-1").await.execution.generation < 7 {}
    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    let first = Worker::find(&up, "worker-1").await.as_proxy(&proxy).await;
    let second = Worker::find(&up, "worker-2").await.as_proxy(&proxy).await;
    let for_seven = app.pinned(Protocol::Http).await;
    assert_eq!(first.open(&app.id, &for_seven.credential, asked).await, OPENED);

    // Frozen, 7's worker has not heard of the retirement when 8 is installed.
    signal(up.part("worker-1").pid, Signal::SIGSTOP);
    let eight = Launch::boot(&up, "twins", &[]).await;
    let registered = manual.register(&up, &eight, "worker-2").await;
    assert_eq!((registered.execution.generation, registered.predecessor_confirmed), (8, false));
    let for_eight = app.pinned(Protocol::Http).await;
    assert_eq!(for_seven.get("/dialler").await.outcome(), (409, "stale_execution"));
    assert_eq!(
        second.open(&app.id, &for_seven.credential, asked).await,
        Verdict::Rejected(Mismatch::Generation.into())
    );
    assert_eq!(for_eight.get("/dialler").await.text(), eight.guest.pid().to_string());

    signal(up.part("worker-1").pid, Signal::SIGCONT);
    assert_eq!(first.open(&app.id, &for_eight.credential, asked).await, Verdict::Rejected(Mismatch::Generation.into()));
    until("7's worker confirms", async || up.orchestrator.retire(&app.id, 7, Rest::Stopped).await.unwrap().confirmed)
        .await;
    assert_eq!(first.open(&app.id, &for_seven.credential, asked).await, Verdict::Rejected(Mismatch::Retired.into()));
    assert_eq!(app.visitor.get("/dialler").await.generation(), 8);
    assert!(is_alive(seven.guest.pid()));
    assert_eq!(manual.requests_through(&seven).await, 0);
}

#[tokio::test]
async fn after_kill_9_with_control_down_netgtw_admits_and_refuses_as_before() {
    let up = up().await;
    let (kept, retired) = (up.app("kept").await, up.app("retired").await);
    let (old, gone) = (kept.show().await.execution.unwrap(), retired.show().await.execution.unwrap());
    up.say(&["sandbox", "move", "kept", "--worker", "worker-1"]).await;
    retired.act(Action::Pause).await;
    let revoked = kept.pinned(Protocol::Http).await.credential;
    up.operator.replace_keys().await.unwrap();
    let key = bypass::signing_key(&up).await;
    let sign = |execution, app: &App| Capability::new(execution, app.purpose(Protocol::Http), now()).sign(&key);
    let table = [
        (&kept, kept.pinned(Protocol::Http).await.credential, OPENED),
        (&kept, sign(old, &kept), Verdict::Rejected(Mismatch::Generation.into())),
        (&kept, revoked, Verdict::Rejected(Rejection::KeyRevoked)),
        (&retired, sign(gone, &retired), Verdict::Rejected(Mismatch::Retired.into())),
    ];
    // A rotation ends when every receiver has saved the bundle.
    up.say(&["keys", "rotate"]).await;
    let (proxy, worker) = (bypass::join(&up, ReceiverRole::Proxy, "bypass").await, Worker::find(&up, "worker-1").await);
    let check = async || {
        let direct = worker.as_proxy(&proxy).await;
        for (app, capability, verdict) in &table {
            assert_eq!(direct.open(&app.id, capability, app.purpose(Protocol::Http)).await, *verdict);
        }
        assert_eq!(kept.visitor.get("/").await.text(), "kept");
    };
    check().await;
    signal(up.part("control").pid, Signal::SIGSTOP);
    up.end_part("worker-1", Signal::SIGKILL).await;
    check().await;
}

#[tokio::test]
async fn netgtw_takes_tunnels_only_from_a_proxy_that_is_not_revoked() {
    let up = up().await;
    let app = up.app("guarded").await;
    let (capability, asked) = (app.pinned(Protocol::Http).await.credential, app.purpose(Protocol::Http));
    let worker = Worker::find(&up, "worker-1").await;
    let verdict = async |tls| worker.connect(tls).await?.tunnel(&app.id, &capability, asked, None).await.map(|it| it.0);

    let ca = std::fs::read_to_string(&up.running.ca).unwrap();
    assert!(verdict(hatchway_client::transport::trusting(Some(&ca)).unwrap()).await.is_err());
    assert!(verdict(bypass::join(&up, ReceiverRole::Netgtw, "rogue").await.client_config()).await.is_err());
    assert_eq!(app.tally().await.connections, 0);

    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    let direct = worker.as_proxy(&proxy).await;
    let (opened, _held) = direct.tunnel(&app.id, &capability, asked, None).await.unwrap();
    assert_eq!(opened, OPENED);
    until("the app has it", async || app.tally().await.open == 1).await;
    up.say(&["receiver", "revoke", "bypass"]).await;
    until("its tunnel has ended", async || app.tally().await.open == 0).await;
    assert!(verdict(proxy.client_config()).await.is_err());
}
