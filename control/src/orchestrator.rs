//! Asks things of the orchestrator, through its webhook.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hatchway_api::secret::random_hex;
use hatchway_api::webhook::{Ask, WebhookCall};
use hatchway_api::{Code, Secret, now};
use hatchway_client::transport::{tls_client, trusting};
use hatchway_client::{Error, Transport, webhook};
use hatchway_node::metrics;
use hatchway_policy::route::State;
use hatchway_policy::{Name, SandboxId};
use http::Method;
use prometheus::{IntCounterVec, register_int_counter_vec};
use serde::{Deserialize, Serialize};

use crate::Control;
use crate::failure::{Outcome, conflict, fail};
use crate::lifecycle::SandboxRow;

/// Its name among the sealed documents.
pub const SEALED: &str = "webhook";
const CALL_LIMIT: Duration = Duration::from_secs(300);
/// A wake's claim is renewed while its call lasts, so one that died with its control is soon taken up again.
const CLAIM: Duration = Duration::from_secs(5);
/// From the end of one wake to the next, while requests still wait.
const REPEAT_AFTER: Duration = Duration::from_secs(2);

metrics! {
    FAILURES: IntCounterVec = register_int_counter_vec!(
        "hatchway_webhook_failures_total", "Calls to the orchestrator that failed.", &["ask"]
    );
}

pub fn register_metrics() {
    Ask::ALL.iter().for_each(|ask| drop(FAILURES.with_label_values(&[ask.as_str()])));
}

#[derive(Serialize, Deserialize)]
pub struct StoredWebhook {
    pub url: String,
    pub ca: Option<String>,
    pub secret: Secret,
}

impl StoredWebhook {
    pub fn transport(&self) -> Result<Transport, Error> {
        let tls = if self.url.starts_with("http://") {
            tls_client().with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth()
        } else {
            trusting(self.ca.as_deref())?
        };
        Transport::new(&self.url, tls, None)
    }

    async fn call(&self, id: &str, call: &WebhookCall) -> Result<(), String> {
        let body = serde_json::to_vec(call).map_err(|error| error.to_string())?;
        let headers = webhook::sign(&self.secret, id, &body, now()).ok_or("its secret is corrupt")?;
        let answer = async {
            let transport = self.transport()?;
            let exchange = async {
                let response = transport.send(Method::POST, "", headers, body).await?;
                Ok((response.status(), transport.read(response, 64 * 1024).await.unwrap_or_default()))
            };
            transport.within(CALL_LIMIT, exchange).await
        };
        match answer.await {
            Ok((status, _)) if status.is_success() => Ok(()),
            Ok((status, text)) if text.is_empty() => Err(format!("it answered {status}")),
            Ok((_, text)) => Err(String::from_utf8_lossy(&text).trim().chars().take(500).collect()),
            // A tenant may read this, so it holds no address.
            Err(Error::Unreachable { cause, .. }) => Err(format!("it cannot be reached: {cause}")),
            Err(error) => Err(error.to_string()),
        }
    }
}

impl Control {
    /// Returns when the orchestrator has done it, or false at once if there is no webhook.
    pub async fn ask(&self, ask: Ask, row: &SandboxRow, worker: Option<Name>) -> Outcome<bool> {
        let mut db = self.store.read().await?;
        let Some(webhook) = db.unseal::<StoredWebhook>(SEALED).await? else { return Ok(false) };
        let sandbox = row.view(db.activity(&row.identity.uid).await?);
        drop(db);
        let id = match ask {
            Ask::Wake | Ask::Pause | Ask::Create | Ask::Delete => {
                format!("{ask}-{}-{}", sandbox.uid, sandbox.generation)
            }
            Ask::Move | Ask::Restart => format!("{ask}-{}", random_hex(10)),
        };
        webhook.call(&id, &WebhookCall { ask, sandbox, worker }).await.map_err(|cause| {
            FAILURES.with_label_values(&[ask.as_str()]).inc();
            let detail = format!("the orchestrator did not {ask} {}: {cause}", row.identity.id);
            hatchway_node::limited!(warn, detail, "a call to the webhook failed");
            fail(Code::OrchestratorFailed, detail)
        })?;
        if ask == Ask::Pause {
            self.expect_no_successor(row).await?;
        }
        Ok(true)
    }

    /// For what nobody but an orchestrator can do.
    pub async fn demand(&self, ask: Ask, row: &SandboxRow, worker: Option<Name>) -> Outcome<()> {
        let asked = self.ask(ask, row, worker).await?;
        asked.then_some(()).ok_or_else(|| conflict("no orchestrator has set a webhook, so there is no one to ask"))
    }

    /// It was a pause and no move, so a request that may not wake it need not wait out the drain's hold.
    async fn expect_no_successor(&self, paused: &SandboxRow) -> Result<()> {
        let mut tx = self.store.write().await?;
        let row = tx.sandbox(&paused.identity.id).await?;
        if let Some(mut row) = row.filter(|row| row.state == State::Paused && row.generation == paused.generation) {
            row.hold_until = now();
            row.reroute(&mut tx).await?;
        }
        tx.commit().await
    }

    /// Unless it has been deleted since it was seen.
    pub async fn delete(&self, actor: &str, seen: &SandboxRow) -> Result<()> {
        let mut tx = self.store.write().await?;
        if let Some(mut row) = tx.sandbox(&seen.identity.id).await?.filter(|row| row.is(&seen.identity)) {
            row.delete(&mut tx, actor).await?;
        }
        tx.commit().await
    }

    /// Starts a wake, unless the sandbox is not paused or one is under way.
    pub async fn wake(self: &Arc<Self>, id: &SandboxId) -> Result<()> {
        let mut tx = self.store.write().await?;
        let Some(mut row) = tx.sandbox(id).await?.filter(|row| row.state == State::Paused) else { return Ok(()) };
        if row.waking.is_some_and(|(generation, until)| generation == row.generation && now() < until) {
            return Ok(());
        }
        row.waking = Some((row.generation, now() + CLAIM));
        tx.put_sandbox(&row).await?;
        tx.commit().await?;

        let control = self.clone();
        tokio::spawn(async move {
            let mut call = std::pin::pin!(control.ask(Ask::Wake, &row, None));
            while tokio::time::timeout(CLAIM / 3, &mut call).await.is_err() {
                control.claim_wake(&row, CLAIM).await?;
            }
            control.claim_wake(&row, REPEAT_AFTER).await
        });
        Ok(())
    }

    async fn claim_wake(&self, woken: &SandboxRow, span: Duration) -> Outcome<()> {
        let mut tx = self.store.write().await?;
        if let Some(row) = tx.sandbox(&woken.identity.id).await?.filter(|row| row.generation == woken.generation) {
            tx.put_sandbox(&SandboxRow { waking: Some((row.generation, now() + span)), ..row }).await?;
            tx.commit().await?;
        }
        Ok(())
    }
}
