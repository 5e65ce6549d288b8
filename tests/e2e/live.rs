//! Certificates that change with no restart.

use std::os::unix::fs::symlink;
use std::time::Duration;

use hatchway_api::now;
use hatchway_api::peer::ReceiverRole;
use hatchway_testkit::process::Signal;
use hatchway_testkit::web::{self, echo};
use hatchway_testkit::{Up, until};
use http::Version;

use crate::{up, up_with};

/// Lays out a version of a Kubernetes secret and swaps it in, as the kubelet does.
fn mount(up: &Up, version: &str, certificate: &str, key: &str) {
    let secret = up.path("secret");
    std::fs::create_dir_all(secret.join(version)).unwrap();
    for (file, text) in [("tls.crt", certificate), ("tls.key", key)] {
        std::fs::write(secret.join(version).join(file), text).unwrap();
        _ = symlink(format!("..data/{file}"), secret.join(file));
    }
    symlink(version, secret.join("..data_tmp")).unwrap();
    std::fs::rename(secret.join("..data_tmp"), secret.join("..data")).unwrap();
}

#[tokio::test]
async fn the_public_certificate_follows_its_files_and_a_bad_pair_leaves_the_last_good_one() {
    let up = up().await;
    let app = up.app("served").await;
    let [first, second] = [(); 2].map(|()| {
        let made = rcgen::generate_simple_self_signed([app.visitor.host.clone()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    });
    mount(&up, "v1", &first.0, &first.1);
    let mut flags = up.receiver_flags(ReceiverRole::Proxy, "edge").await;
    flags.extend(
        [("cert-file", "tls.crt"), ("key-file", "tls.key")]
            .map(|(flag, file)| (flag, up.path("secret").join(file).display().to_string())),
    );
    let (_proxy, listening) = up.start_part("proxy", &flags).await;
    let trusting =
        |(certificate, _): &(String, String)| app.visitor.through(listening.0["https"]).trusting(certificate);
    let mut socket = trusting(&first).websocket().await;

    let metrics = format!("http://{}/metrics", listening.0["metrics"]);
    for (count, (version, certificate, key)) in (1..).zip([("v2", &*second.0, &*first.1), ("v3", "", "")]) {
        mount(&up, version, certificate, key);
        let refused = async || web::metric(&metrics, "hatchway_updates_refused_total", &["certificate"]).await;
        until("it is refused", async || refused().await >= f64::from(count)).await;
        assert_eq!(trusting(&first).get("/").await.generation(), 1);
    }
    assert!(
        std::fs::read_to_string(up.path("edge.log")).unwrap().contains("the key does not belong to the certificate")
    );

    let as_saved_on_windows = |pem: &str| format!("\u{feff}{}# a comment\r\n", pem.replace('\n', "\r\n"));
    mount(&up, "v4", &as_saved_on_windows(&second.0), &as_saved_on_windows(&second.1));
    until("the new one serves", async || trusting(&second).tls(Version::HTTP_2).await.is_ok()).await;
    assert!(trusting(&first).tls(Version::HTTP_2).await.is_err());
    echo(&mut socket, "still here").await.unwrap();
}

#[tokio::test]
async fn internal_certificates_are_renewed_before_they_expire() {
    let up = up_with(&[("CERTIFICATE_LIFE", "12s")]).await;
    let first_expiry = now() + Duration::from_secs(13);
    let app = up.app("renewed").await;
    let mut socket = app.visitor.websocket().await;
    until("the first certificates have expired", async || now() > first_expiry).await;

    // Each of these makes new connections, which only a good certificate opens.
    up.say(&["sandbox", "move", "renewed"]).await;
    echo(&mut socket, "still here").await.unwrap();
    up.end_part("control", Signal::SIGKILL).await;
    up.say(&["sandbox", "move", "renewed"]).await;
    echo(&mut socket, "and still").await.unwrap();
    for part in ["control", "proxy", "worker-1"] {
        assert!(
            up.metric(part, "hatchway_certificate_expiry_timestamp_seconds", &["internal"]).await > now().secs() as f64
        );
    }
}
