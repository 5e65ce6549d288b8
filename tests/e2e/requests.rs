//! What the app and the client see of each other, and the errors in between.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::{self, Signal, cost};
use hatchway_testkit::web::{self, BOTH, Reply, Visitor, close_code, echo, full, streamed};
use hatchway_testkit::{Up, soon, until};
use http::{HeaderMap, Version};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{programs, up, up_with};

const ODD_TARGET: &str = "/inspect/a%2Fb/../c//d?x=%20&x=+&y";

/// The values of one field, as the witness saw them.
fn seen(reply: &Reply, name: &str) -> Vec<String> {
    let fields: Vec<(String, String)> = serde_json::from_value(reply.json()["fields"].clone()).unwrap();
    fields.into_iter().filter(|(each, _)| each == name).map(|(_, value)| value).collect()
}

/// Has the app answer with these bytes, and close or hold its connection.
async fn say(visitor: &Visitor, version: Version, method: &str, path: &str, bytes: &str) -> anyhow::Result<Reply> {
    let mut connection = visitor.connect(version).await;
    soon("a reply", connection.exchange(connection.request(method, path).header("x-say", bytes), full(""))).await
}

#[tokio::test]
async fn the_app_sees_the_request_as_sent_and_nothing_of_hatchways() {
    let up = up().await;
    let app = up.app("seen").await;
    for version in BOTH {
        let mut connection = app.visitor.connect(version).await;
        let fields = [
            ("authorization", "Bearer own"),
            ("x-twice", "1"),
            ("x-twice", "2"),
            ("cookie", "a=1"),
            ("cookie", "b=2"),
            ("x-forwarded-host", "forged"),
            ("x-forwarded-for", "192.0.2.1"),
            ("x-forwarded-port", "1"),
            ("forwarded", "for=192.0.2.1"),
            ("hatchway-generation", "9"),
        ];
        let request =
            fields.iter().fold(connection.request("PUT", ODD_TARGET), |it, (name, value)| it.header(*name, *value));
        let reply = connection.exchange(request, full("héllo")).await.unwrap();
        assert_eq!(reply.generation(), 1);
        assert_eq!(
            [&reply.json()["method"], &reply.json()["target"], &reply.json()["body"]],
            ["PUT", ODD_TARGET, "héllo"]
        );
        assert_eq!(seen(&reply, "authorization"), ["Bearer own"]);
        assert_eq!(seen(&reply, "x-twice"), ["1", "2"]);
        assert_eq!(seen(&reply, "cookie").join("|"), if version == Version::HTTP_2 { "a=1; b=2" } else { "a=1|b=2" });
        assert_eq!([seen(&reply, "host"), seen(&reply, "x-forwarded-host")], [[app.visitor.host.as_str()]; 2]);
        assert_eq!([seen(&reply, "x-forwarded-for"), seen(&reply, "x-forwarded-proto")], [["127.0.0.1"], ["https"]]);
        for gone in ["hatchway-", "hwt_", "forged", "192.0.2.1", "x-forwarded-port"] {
            assert!(!reply.text().contains(gone), "{gone} in {}", reply.text());
        }
    }
    let absolute = app.visitor.head(&format!("GET https://{}/inspect", app.visitor.host), "Connection: close\r\n");
    let mut reply = String::new();
    app.visitor.bare(absolute.as_bytes()).await.1.read_to_string(&mut reply).await.unwrap();
    assert!(reply.contains(r#""target":"/inspect""#) && reply.matches(r#"["host","#).count() == 1, "{reply}");
    let upgrade =
        app.visitor.head(&format!("GET {ODD_TARGET}"), "Connection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\n");
    assert!(app.visitor.bare(upgrade.as_bytes()).await.0.contains(&format!("x-target: {ODD_TARGET}\r\n")));
}

#[tokio::test]
async fn a_sandbox_is_reached_by_headers_in_plain_http_and_on_ipv6_alone() {
    let up = up().await;
    let app = up.app("named").await;
    assert_eq!(app.visitor.to_port(app.second_port).get("/").await.text(), "named");
    let mut plain = tokio::net::TcpStream::connect(up.running.http).await.unwrap();
    let fields =
        format!("Hatchway-Sandbox: NAMED\r\nHatchway-Port: {}\r\nHatchway-Token: {}", app.port, app.visitor.credential);
    plain.write_all(format!("GET /inspect HTTP/1.0\r\nHost: 127.0.0.1\r\n{fields}\r\n\r\n").as_bytes()).await.unwrap();
    let mut reply = String::new();
    soon("the reply", plain.read_to_string(&mut reply)).await.unwrap();
    assert!(reply.starts_with("HTTP/1.0 200") && reply.contains(r#"["x-forwarded-proto","http"]"#), "{reply}");
}

#[tokio::test]
async fn the_client_sees_the_response_as_sent_but_an_app_cannot_speak_for_hatchway() {
    let up = up().await;
    let app = up.app("answers").await;
    let answer = "HTTP/1.1 100 Continue||HTTP/1.0 403 No|Set-Cookie: a=1|Set-Cookie: b=2|Hatchway-Error: forbidden|\
                  Hatchway-Generation: 9|Connection: close, x-hop|X-Hop: 1||until the end";
    for version in BOTH {
        let reply = say(&app.visitor, version, "GET", "/say", answer).await.unwrap();
        assert_eq!((reply.outcome(), reply.text()), ((403, ""), "until the end"));
        assert_eq!(reply.headers.get_all("set-cookie").iter().collect::<Vec<_>>(), ["a=1", "b=2"]);
        assert_eq!((reply.header("hatchway-generation"), reply.header("x-hop")), ("1", ""));
        let head = say(&app.visitor, version, "HEAD", "/say", "HTTP/1.1 200 OK|Content-Length: 77||").await.unwrap();
        assert_eq!((head.header("content-length"), head.text()), ("77", ""));

        let mut connection = app.visitor.connect(version).await;
        let trailers = HeaderMap::from_iter(
            [("x-sum", "42"), ("hatchway-token", "secret")]
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        );
        let body = streamed(stream::iter(["body".into()])).with_trailers(async { Some(Ok(trailers)) }).boxed_unsync();
        let request =
            connection.request("POST", "/trailers").header("te", "trailers").header("trailer", "x-sum, hatchway-token");
        let back = connection.send(request, body).await.unwrap().collect().await.unwrap().trailers().cloned().unwrap();
        assert_eq!((back.len(), &back["x-sum"], &back["x-fields"]), (2, &"42".parse().unwrap(), &"1".parse().unwrap()));
    }
}

#[tokio::test]
async fn a_response_is_framed_rightly_however_it_is_cut_and_an_ambiguous_one_is_refused() {
    let up = up().await;
    let app = up.app("framed").await;
    for path in ["/say-and-hold", "/say-slowly"] {
        for (answer, expected) in [
            ("HTTP/1.1 200 OK|Content-Length: 5|Content-Length: 5|Connection: close||hello", Some("hello")),
            ("|HTTP/1.1 103 Hints|Link: </a>||HTTP/1.0 200|Content-Length: 5||hello, and more", Some("hello")),
            (
                "HTTP/1.0 200 OK|Transfer-Encoding: Chunked|Content-Length: 1||2;x=y|he|A|llo, world|0|X: 1||",
                Some("hello, world"),
            ),
            ("HTTP/1.0 204 No Content||", Some("")),
            ("HTTP/1.0 304 Not Modified|Content-Length: 9||", Some("")),
            ("HTTP/1.1 200 OK|Content-Length: 5|Content-Length: 6||hello", None),
            ("HTTP/1.1 200 OK|Content-Length: +5||hello", None),
            ("HTTP/1.1 200 OK|Transfer-Encoding: gzip, chunked||0||", None),
            ("HTTP/1.1 200 OK|No colon||", None),
            ("SSH-2.0-OpenSSH|", None),
        ] {
            for version in BOTH {
                let reply = say(&app.visitor, version, "POST", path, answer).await.unwrap();
                let refused = reply.outcome() == (502, "bad_gateway");
                assert_eq!((!refused).then(|| reply.text()), expected, "{answer}");
            }
        }
        for answer in ["5|hello, world|0||", "five|hello|0||"] {
            let answer = format!("HTTP/1.1 200 OK|Transfer-Encoding: chunked||{answer}");
            assert!(say(&app.visitor, Version::HTTP_11, "GET", path, &answer).await.is_err(), "{answer}");
        }
    }

    // The app is told one length, which is the one that the proxy went by.
    let smuggling = app
        .visitor
        .head("GET /inspect", "Content-Length: 3\r\nTransfer-Encoding: chunked\r\nConnection: transfer-encoding\r\n");
    // Pipelined, where it is not refused.
    let mut seen = String::new();
    app.visitor
        .bare((app.visitor.head("GET /", "") + &smuggling + "5\r\nhello\r\n0\r\n\r\n").as_bytes())
        .await
        .1
        .read_to_string(&mut seen)
        .await
        .unwrap();
    assert!(seen.contains(r#""body":"hello""#) && !seen.contains(r#""content-length""#), "{seen}");
}

#[tokio::test]
async fn an_answer_that_comes_before_the_upload_has_ended_reaches_the_client() {
    let up = up().await;
    let app = up.app("early").await;
    for version in BOTH {
        let mut connection = app.visitor.connect(version).await;
        let request =
            connection.request("POST", "/say-and-hold").header("x-say", "HTTP/1.1 413 No|Content-Length: 3||big");
        let endless = streamed(stream::iter(Pattern::pieces(100_000)).chain(stream::pending()));
        assert_eq!(soon("the answer", connection.exchange(request, endless)).await.unwrap().text(), "big");
        assert_eq!(app.visitor.post("/").await.text(), "early");
    }
}

#[tokio::test]
async fn streams_arrive_as_they_are_written_and_none_waits_for_another() {
    let up = up().await;
    let app = up.app("streams").await;
    let shared = app.visitor.connect(Version::HTTP_2).await;
    let mut connections: Vec<_> = (0..200).map(|_| shared.share()).collect();
    connections.push(app.visitor.connect(Version::HTTP_11).await);
    let bodies = join_all(connections.iter_mut().map(async |connection| {
        let mut body = connection.open("/one-event").await;
        assert_eq!(soon("the event", body.frame()).await.unwrap().unwrap().into_data().unwrap(), "data: 1\n\n");
        body
    }));
    let bodies = bodies.await;
    assert_eq!(app.tally().await.open, 201);
    drop((bodies, connections, shared));
    until("the proxy has let go of them all", async || {
        up.metric("worker-1", "hatchway_tunnels_open", &[]).await == 0.0
    })
    .await;
}

#[tokio::test]
async fn a_gibibyte_goes_each_way_in_under_64_mib_a_process() {
    const TOTAL: u64 = 1 << 30;
    let up = up().await;
    let app = up.app("bulk").await;
    for version in BOTH {
        let mut connection = app.visitor.connect(version).await;
        let upload =
            connection.exchange(connection.request("POST", "/upload"), streamed(stream::iter(Pattern::pieces(TOTAL))));
        assert_eq!(upload.await.unwrap().text(), TOTAL.to_string());
        let (mut body, mut pattern) = (connection.open(&format!("/download/{TOTAL}")).await, Pattern::default());
        while let Some(frame) = body.frame().await {
            pattern.check(&frame.unwrap().into_data().unwrap()).unwrap();
        }
        assert_eq!(pattern.0, TOTAL);
    }
    for part in up.processes() {
        let peak = cost(part.pid).peak_resident >> 20;
        println!("{} {}: {peak} MiB", part.role, part.name);
        assert!(peak < 64, "{part:?} took {peak} MiB");
    }
}

#[tokio::test]
async fn tunnels_are_pooled_but_never_for_a_websocket_or_after_an_unclean_exchange() {
    let up = up_with(&[("THREADS", "1")]).await;
    let app = up.app("pooled").await;
    for _ in 0..5 {
        app.visitor.post("/").await.generation();
    }
    assert_eq!(app.tally().await.connections, 1);
    for _ in 0..2 {
        app.visitor.websocket().await.close(None).await.unwrap();
    }
    assert_eq!(app.tally().await.connections, 3);

    // It answers twice. The second must never be taken for the answer to another request.
    let twice = "HTTP/1.1 200 OK|Content-Length: 3||oneHTTP/1.1 200 OK|Content-Length: 3||two";
    assert_eq!(say(&app.visitor, Version::HTTP_11, "GET", "/say-and-hold", twice).await.unwrap().text(), "one");
    assert_eq!(app.visitor.get("/").await.text(), "pooled");
    let mut abandoned = app.visitor.connect(Version::HTTP_2).await;
    drop(abandoned.open("/download/100000000").await);
    assert_eq!(abandoned.post("/").await.text(), "pooled");
    assert_eq!(app.tally().await.connections, 5);
}

#[tokio::test]
async fn each_failure_has_its_own_code_and_an_id_that_is_in_the_log() {
    let up = up_with(&[("RESPONSE_TIMEOUT", "3s"), ("HEAD_TIMEOUT", "3s"), ("MAX_TUNNELS", "4")]).await;
    let app = up.app("errors").await;
    let closed = hatchway_testkit::free_port().to_string();
    up.say(&["sandbox", "update", "errors", "--port", &app.port.to_string(), "--port", &closed]).await;
    let visitor = &app.visitor;
    let said = async |method, path, bytes| say(visitor, Version::HTTP_2, method, path, bytes).await.unwrap();
    let requests = async || app.tally().await.requests;

    let mut replies = vec![
        (visitor.to_port(closed.parse().unwrap()).get("/").await, (502, "port_closed")),
        (visitor.to_port(0).get("/").await, (400, "bad_request")),
        (said("GET", "/say", "SSH-2.0-OpenSSH||").await, (502, "bad_gateway")),
        (
            said("GET", "/say-and-hold", "HTTP/1.1 101 OK|Connection: upgrade|Upgrade: websocket||").await,
            (502, "bad_gateway"),
        ),
        (said("GET", "/say-and-hold", "").await, (504, "timeout")),
    ];
    let before = requests().await;
    replies.push((said("POST", "/say", "").await, (502, "outcome_unknown")));
    assert_eq!(requests().await, before + 1, "a POST is never replayed");
    replies.push((said("GET", "/say", "").await, (502, "outcome_unknown")));
    assert_eq!(requests().await, before + 3, "a GET is replayed once");
    until("no tunnel is open", async || up.metric("worker-1", "hatchway_tunnels_open", &[]).await == 0.0).await;
    let _all_four = join_all((0..4).map(|_| visitor.websocket())).await;
    replies.push((visitor.get("/").await, (429, "over_limit")));

    for (reply, expected) in replies {
        assert_eq!((reply.outcome(), reply.header("content-type")), (expected, "application/problem+json"));
        assert_eq!(reply.header("retry-after").is_empty(), expected.0 != 429);
        assert_eq!(
            [&reply.json()["code"], &reply.json()["request_id"]],
            [expected.1, reply.header("hatchway-request-id")]
        );
        assert!(up.log("proxy").contains(reply.header("hatchway-request-id")) && !reply.text().contains("127.0.0.1"));
    }

    let big = "x".repeat(70_000);
    for (request, status) in [
        ("not http at all\r\n\r\n".to_owned(), 400),
        (visitor.head("POST /", "Content-Length: 1\r\nContent-Length: 2\r\n"), 400),
        (visitor.head("GET /", &format!("X-Big: {big}\r\n")), 431),
        (visitor.head("GET /", "Host: 1-other.hatchway.localhost\r\n"), 400),
        ("GET / HTTP/1.1\r\nHost: never-fini".into(), 400),
    ] {
        let (head, _) = visitor.bare(request.as_bytes()).await;
        assert!(
            head.starts_with(&format!("HTTP/1.1 {status}")) && head.contains("hatchway-error: bad_request"),
            "{head}"
        );
    }
    let mut browser = visitor.holding("").connect(Version::HTTP_2).await;
    let page = browser.exchange(browser.request("GET", "/").header("accept", "text/html,*/*"), full("")).await.unwrap();
    assert_eq!((page.outcome(), page.header("content-type")), ((401, "unauthorized"), "text/html; charset=utf-8"));
}

#[tokio::test]
async fn nothing_cut_short_looks_whole() {
    let up = up().await;
    let app = up.app("cut").await;
    for (done, version) in (1..).zip(BOTH) {
        for answer in
            ["HTTP/1.1 200 OK|Content-Length: 10||short", "HTTP/1.1 200 OK|Transfer-Encoding: chunked||5|short|"]
        {
            assert!(say(&app.visitor, version, "GET", "/say", answer).await.is_err());
        }
        let mut connection = app.visitor.connect(version).await;
        let body = streamed(stream::iter(Pattern::pieces(100_000)).chain(stream::pending()));
        let before = app.tally().await.requests;
        let upload =
            tokio::spawn(async move { connection.exchange(connection.request("POST", "/upload"), body).await });
        until("the upload has begun", async || app.tally().await.requests > before).await;
        upload.abort();
        until("the app sees it fail", async || app.tally().await.uploads_cut == done).await;
    }
    assert_eq!(app.tally().await.uploads_whole, 0);
}

#[tokio::test]
async fn a_websocket_carries_any_size_and_closes_when_its_app_dies() {
    let up = up().await;
    let app = up.app("sockets").await;
    let mut socket = app.visitor.websocket().await;
    for size in [0, 1, 126, 65_536, 5_000_000] {
        echo(&mut socket, Pattern::pieces(size).flatten().collect::<Vec<u8>>()).await.unwrap();
    }
    assert_eq!(app.visitor.holding("").try_websocket("/").await.unwrap_err().outcome(), (401, "unauthorized"));

    // What a client sends behind an upgrade that the app refuses goes nowhere.
    let upgrade = "Connection: upgrade\r\nUpgrade: websocket\r\nX-Say: HTTP/1.1 426 No|Content-Length: 0||\r\n";
    let smuggled = app.visitor.head("GET /say-and-hold", upgrade) + "GET / HTTP/1.1\r\nHost: x\r\n\r\n";
    let before = app.tally().await.requests;
    assert!(app.visitor.bare(smuggled.as_bytes()).await.0.starts_with("HTTP/1.1 426"));
    assert_eq!(app.tally().await.requests, before + 1);

    let guest = up.processes().into_iter().find(|part| part.role == "guest" && part.name == "sockets").unwrap();
    process::signal(process::family(guest.pid)[1], Signal::SIGKILL);
    assert_eq!(close_code(&mut socket).await, None);
}

#[tokio::test]
async fn each_execution_can_have_a_netgtw_of_its_own() {
    let up = Up::start(programs(), &["--netgtw", "per-sandbox"], &[]).await;
    let app = up.app("own").await;
    let workers =
        || up.processes().into_iter().filter(|part| part.role == "netgtw").map(|part| part.name).collect::<Vec<_>>();
    let (before, mut socket) = (app.show().await.worker.unwrap().to_string(), app.visitor.websocket().await);
    let after = up.json(&["sandbox", "move", "own"]).await["worker"].as_str().unwrap().to_owned();
    echo(&mut socket, "still here").await.unwrap();
    until("the old one has gone", async || {
        workers().len() == 2 && workers().contains(&after) && !workers().contains(&before)
    })
    .await;

    let other = hatchway_testkit::manual::Manual::create(&up, "other").await;
    let launch = hatchway_testkit::manual::Launch::boot(&up, "other", &[]).await;
    let refusal = up.orchestrator.register(&other.app.id, &launch.registration(&up, 0, &after)).await.unwrap_err();
    assert!(refusal.to_string().contains("serves another sandbox"), "{refusal}");
    for path in ["healthz", "readyz"] {
        assert_eq!(web::fetch(&up.part(&after).metrics.unwrap().replace("metrics", path)).await.unwrap().status, 200);
    }
}
