//! A real Prometheus scrapes `up`, and runs the rules and the dashboard's queries.

use std::process::Command;

use hatchway_api::sandbox::Action;
use hatchway_testkit::process::Started;
use hatchway_testkit::web::{self, BOTH};
use hatchway_testkit::{free_port, until};
use serde_json::{Value, json};

use crate::{output, source, up};

const RULES: &str = "deploy/prometheus/rules.yml";
const REQUESTS: usize = 100;

#[test]
fn the_rules_pass_their_tests_and_each_alert_has_a_test_and_a_place_in_the_guide() {
    output(Command::new("promtool").args(["check", "rules"]).arg(source(RULES)));
    output(Command::new("promtool").args(["test", "rules"]).arg(source("deploy/prometheus/rules.test.yml")));
    let [rules, tests, guide] = [RULES, "deploy/prometheus/rules.test.yml", "docs/operating.md"]
        .map(|it| std::fs::read_to_string(source(it)).unwrap());
    let alerts: Vec<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        assert!(tests.contains(alert) && guide.contains(alert), "{alert}");
    }
}

#[tokio::test]
async fn prometheus_scrapes_up_and_every_query_has_data() {
    let up = up().await;
    let app = up.app("watched").await;
    let targets: Vec<_> = up.processes().into_iter().filter_map(|part| Some((part.role, part.metrics?))).collect();
    let jobs = ["control", "proxy", "netgtw"].map(|job| {
        let addresses = targets.iter().filter(|(role, _)| role == job).map(|(_, url)| url.split('/').nth(2));
        json!({ "job_name": format!("hatchway-{job}"), "static_configs": [{ "targets": addresses.collect::<Vec<_>>() }] })
    });
    let every = json!({ "scrape_interval": "500ms", "evaluation_interval": "500ms" });
    let settings = json!({ "global": every, "rule_files": [source(RULES)], "scrape_configs": jobs });
    std::fs::write(up.path("prometheus.yml"), settings.to_string()).unwrap();
    let address = format!("127.0.0.1:{}", free_port());
    let mut command = Command::new("prometheus");
    command.arg("--config.file").arg(up.path("prometheus.yml")).arg("--storage.tsdb.path").arg(up.path("tsdb"));
    let _prometheus = Started::spawn(command.args(["--web.listen-address", &address]), &up.path("prometheus.log"));

    // Its finite values. None if Prometheus is not up yet.
    let query = async |expression: &str| -> Vec<f64> {
        let escaped: String =
            expression.replace("$__rate_interval", "5m").bytes().map(|byte| format!("%{byte:02x}")).collect();
        let reply = web::fetch(&format!("http://{address}/api/v1/query?query={escaped}")).await;
        let Some(reply) = reply.ok().filter(|reply| reply.status != 503) else { return Vec::new() };
        assert_eq!(reply.status, 200, "{expression}: {}", reply.text());
        let series = reply.json()["data"]["result"].as_array().unwrap().clone();
        series
            .iter()
            .map(|one| one["value"][1].as_str().unwrap().parse().unwrap())
            .filter(|value: &f64| value.is_finite())
            .collect()
    };
    until("every part is scraped", async || query("sum(up)").await == [4.0]).await;

    for version in BOTH {
        let mut connection = app.visitor.connect(version).await;
        for _ in 0..REQUESTS / 2 {
            connection.get("/delay/20").await.generation();
        }
        assert_eq!(app.visitor.holding("").connect(version).await.get("/").await.status, 401);
    }
    let sent = [REQUESTS as f64];
    until("the requests are scraped", async || {
        query("sum(hatchway_request_duration_seconds_count)").await == [sent[0] + 2.0]
    })
    .await;
    assert_eq!(query(r#"hatchway_request_duration_seconds_count{outcome="ok"}"#).await, sent);
    assert_eq!(query(r#"hatchway_admissions_total{checkpoint="proxy",verdict="admit"}"#).await, sent);
    let median = async |buckets: &str| query(&format!("histogram_quantile(0.5, {buckets})")).await[0];
    let delayed = 0.01..=0.025;
    assert!(delayed.contains(&median(r#"hatchway_request_duration_seconds_bucket{outcome="ok"}"#).await));
    for stage in ["admit", "first_byte"] {
        assert_eq!(query(&format!(r#"hatchway_stage_duration_seconds_count{{stage="{stage}"}}"#)).await, sent);
        let median = median(&format!(r#"hatchway_stage_duration_seconds_bucket{{stage="{stage}"}}"#)).await;
        assert_eq!(delayed.contains(&median), stage == "first_byte", "{stage}: {median}");
    }

    let _socket = app.visitor.websocket().await;
    app.act(Action::Pause).await;
    app.visitor.get("/").await.generation();
    up.say(&["keys", "rotate"]).await;
    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(source("deploy/grafana/hatchway.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let rules = std::fs::read_to_string(source(RULES)).unwrap();
    let recorded = rules.lines().filter_map(|line| line.trim().strip_prefix("- record: "));
    let expressions: Vec<_> = panels.flatten().map(|target| target["expr"].as_str().unwrap()).chain(recorded).collect();
    assert!(expressions.len() > 20);
    for expression in expressions {
        until(&format!("there is data for {expression}"), async || !query(expression).await.is_empty()).await;
    }

    let documented = std::fs::read_to_string(source("docs/metrics.md")).unwrap();
    for (_, url) in &targets {
        let scrape = web::fetch(url).await.unwrap();
        std::fs::write(up.path("scrape"), &scrape.body).unwrap();
        output(
            Command::new("promtool").args(["check", "metrics"]).stdin(std::fs::File::open(up.path("scrape")).unwrap()),
        );
        for name in scrape.text().lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
            assert!(name.starts_with("process_") || documented.contains(name), "{name} is not documented");
        }
    }
}
