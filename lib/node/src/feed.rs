//! Follows control's change feed.

use std::time::Duration;

use anyhow::{Context, Result};
use backon::{ExponentialBuilder, Retryable};
use hatchway_api::internal::{Change, Feed, FeedRequest, path};
use hatchway_api::now;
use hatchway_api::operator::Report;
use hatchway_client::Transport;

use crate::trust::refuse_bundle;
use crate::{Node, Trust, metrics};

/// Control answers within five seconds even when nothing has changed.
const POLL_LIMIT: Duration = Duration::from_secs(10);

impl Node {
    /// Never returns. Keys and rules are applied here, and everything else is given to `apply`.
    pub async fn follow(&self, apply: impl Fn(Change)) {
        let mut request = first_request(self.address.clone());
        let delays = ExponentialBuilder::new().with_jitter().without_max_times();
        let delays = delays.with_min_delay(Duration::from_millis(20)).with_max_delay(Duration::from_millis(300));
        loop {
            match self.trust.save().await {
                Ok(serial) => request.report.bundle_serial = serial,
                Err(error) => tracing::error!(error = format!("{error:#}"), "cannot save the key bundle"),
            }
            request.report.stages = metrics::stage_quantiles();
            let mut failures = 0_u64;
            let poll = (|| self.feed.call_any::<Feed>(path::FEED, &request, POLL_LIMIT)).retry(delays);
            let poll = poll.notify(|error, _| {
                if failures.is_multiple_of(100) {
                    tracing::warn!(%error, "cannot follow control's feed; serving from what is held");
                }
                failures += 1;
            });
            let Ok(feed) = poll.await else { continue };

            measure(&feed, &mut request);
            for entry in feed.entries {
                let is_bundle = entry.change.get("bundle").is_some();
                match serde_json::from_value(entry.change) {
                    Ok(Change::Bundle(set)) => self.trust.offer_bundle(set).await,
                    Ok(Change::Rules(rules)) => self.trust.offer_rules(rules).await,
                    Ok(change) => apply(change),
                    Err(error) if is_bundle => refuse_bundle(&error),
                    Err(_) => crate::limited!(warn, "passed over a change that this release cannot read"),
                }
            }
            request.after = Some(feed.position);
        }
    }
}

fn measure(feed: &Feed, request: &mut FeedRequest) {
    let report = &mut request.report;
    report.clock_offset_ms = now().millis() as i64 - feed.clock.millis() as i64;
    // The first answers are history, and say nothing of the lag.
    if let (Some(oldest), Some(1..)) = (feed.entries.first(), request.after) {
        report.feed_lag_ms = feed.clock.since(oldest.written).as_millis() as u64;
    }
    metrics::CLOCK_OFFSET.set(report.clock_offset_ms as f64 / 1000.0);
    metrics::FEED_LAG.set(report.feed_lag_ms as f64 / 1000.0);
    metrics::FEED_HEARD.set(now().secs() as i64);
}

fn first_request(address: Option<String>) -> FeedRequest {
    FeedRequest { after: None, report: Report { address, ..Report::default() } }
}

pub(crate) async fn first_trust(control: &Transport, address: Option<String>) -> Result<Trust> {
    let feed: Feed = control.call_any(path::FEED, &first_request(address), POLL_LIMIT).await?;
    let (mut bundle, mut rules) = (None, None);
    for entry in feed.entries {
        match serde_json::from_value(entry.change) {
            Ok(Change::Bundle(set)) => bundle = Some(set.try_into()?),
            Ok(Change::Rules(found)) => rules = Some(found),
            _ => {}
        }
    }
    Ok(Trust { bundle: bundle.context("control sent no bundle")?, rules: rules.context("control sent no rules")? })
}
