//! One method for each call of the public API.

use std::time::Duration;

use hatchway_api::event::Events;
use hatchway_api::execution::*;
use hatchway_api::operator::*;
use hatchway_api::sandbox::*;
use hatchway_api::token::*;
use hatchway_api::webhook::{NewWebhook, Webhook};
use hatchway_api::{Page, Secret};
use hatchway_policy::bundle::JwkSet;
use hatchway_policy::{Execution, KeyId, Name, OperatorPolicy, Purpose, SandboxId, Uid};
use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::transport::{Error, Transport, trusting};

/// Longer than control waits for an orchestrator.
const LIMIT: Duration = Duration::from_secs(330);

type Answer<T> = Result<T, Error>;

#[derive(Clone)]
pub struct Client(Transport);

impl Client {
    /// Trusts `ca_pem`, or else the system's certificates. Replicas' URLs have commas between them.
    pub fn new(url: &str, ca_pem: Option<&str>, key: &Secret) -> Answer<Self> {
        Ok(Self(Transport::to_any(url, trusting(ca_pem)?, None)?.with_key(key)?))
    }

    pub async fn create_sandbox(&self, new: &NewSandbox) -> Answer<Sandbox> {
        self.post("/v1/sandboxes", new).await
    }

    pub async fn sandboxes(&self) -> Answer<Vec<Sandbox>> {
        self.all("/v1/sandboxes").await
    }

    pub async fn sandbox(&self, id: &SandboxId) -> Answer<Sandbox> {
        self.bare(Method::GET, &format!("/v1/sandboxes/{id}")).await
    }

    pub async fn update_sandbox(&self, id: &SandboxId, update: &SandboxUpdate) -> Answer<Sandbox> {
        self.with(Method::PATCH, &format!("/v1/sandboxes/{id}"), update).await
    }

    pub async fn delete_sandbox(&self, id: &SandboxId) -> Answer<()> {
        self.bare(Method::DELETE, &format!("/v1/sandboxes/{id}")).await
    }

    /// Returns when the orchestrator has done it.
    pub async fn act(&self, id: &SandboxId, action: Action, worker: Option<Name>) -> Answer<Sandbox> {
        self.post(&format!("/v1/sandboxes/{id}/actions"), &ActionRequest { action, worker }).await
    }

    pub async fn register(&self, id: &SandboxId, registration: &Registration) -> Answer<Registered> {
        self.post(&format!("/v1/sandboxes/{id}/executions"), registration).await
    }

    pub async fn drain(&self, id: &SandboxId, generation: u64, hold: Option<Duration>) -> Answer<Drained> {
        self.post(&format!("/v1/sandboxes/{id}/executions/{generation}/drain"), &DrainRequest { hold }).await
    }

    pub async fn retire(&self, id: &SandboxId, generation: u64, state: Rest) -> Answer<Retired> {
        self.post(&format!("/v1/sandboxes/{id}/executions/{generation}/retire"), &RetireRequest { state }).await
    }

    pub async fn update_execution(
        &self,
        id: &SandboxId,
        generation: u64,
        update: &ExecutionUpdate,
    ) -> Answer<Execution> {
        self.with(Method::PATCH, &format!("/v1/sandboxes/{id}/executions/{generation}"), update).await
    }

    pub async fn events(&self, after: u64, wait: bool) -> Answer<Events> {
        self.bare(Method::GET, &format!("/v1/events?after={after}&wait={wait}")).await
    }

    pub async fn set_webhook(&self, new: &NewWebhook) -> Answer<Webhook> {
        self.with(Method::PUT, "/v1/webhook", new).await
    }

    pub async fn remove_webhook(&self) -> Answer<()> {
        self.bare(Method::DELETE, "/v1/webhook").await
    }

    pub async fn create_token(&self, id: &SandboxId, new: &NewToken) -> Answer<IssuedToken> {
        self.post(&format!("/v1/sandboxes/{id}/tokens"), new).await
    }

    pub async fn tokens(&self, id: &SandboxId) -> Answer<Vec<Token>> {
        self.all(&format!("/v1/sandboxes/{id}/tokens")).await
    }

    pub async fn extend_token(&self, token: &Uid, ttl: Duration) -> Answer<Token> {
        self.with(Method::PATCH, &format!("/v1/tokens/{token}"), &Extension { ttl }).await
    }

    pub async fn revoke_token(&self, token: &Uid) -> Answer<()> {
        self.bare(Method::DELETE, &format!("/v1/tokens/{token}")).await
    }

    pub async fn capability(&self, id: &SandboxId, purpose: Purpose) -> Answer<IssuedCapability> {
        self.post(&format!("/v1/sandboxes/{id}/capabilities"), &NewCapability { purpose }).await
    }

    pub async fn explain(&self, id: &SandboxId, request: &ExplainRequest) -> Answer<Explanation> {
        self.post(&format!("/v1/sandboxes/{id}/explain"), request).await
    }

    pub async fn create_api_key(&self, new: &NewApiKey) -> Answer<IssuedApiKey> {
        self.post("/v1/api-keys", new).await
    }

    pub async fn api_keys(&self) -> Answer<Vec<ApiKey>> {
        self.all("/v1/api-keys").await
    }

    pub async fn revoke_api_key(&self, id: &Uid) -> Answer<()> {
        self.bare(Method::DELETE, &format!("/v1/api-keys/{id}")).await
    }

    pub async fn create_join_token(&self, new: &NewJoinToken) -> Answer<IssuedJoinToken> {
        self.post("/v1/join-tokens", new).await
    }

    pub async fn receivers(&self) -> Answer<Vec<Receiver>> {
        self.all("/v1/receivers").await
    }

    pub async fn revoke_receiver(&self, name: &Name) -> Answer<()> {
        self.bare(Method::DELETE, &format!("/v1/receivers/{name}")).await
    }

    pub async fn ingress(&self) -> Answer<Ingress> {
        self.bare(Method::GET, "/v1/ingress").await
    }

    pub async fn policy(&self) -> Answer<OperatorPolicy> {
        self.bare(Method::GET, "/v1/policy").await
    }

    pub async fn set_policy(&self, policy: &OperatorPolicy) -> Answer<OperatorPolicy> {
        self.with(Method::PUT, "/v1/policy", policy).await
    }

    pub async fn bundle(&self) -> Answer<JwkSet> {
        self.bare(Method::GET, hatchway_api::internal::path::BUNDLE).await
    }

    pub async fn keys(&self) -> Answer<Keys> {
        self.bare(Method::GET, "/v1/keys").await
    }

    /// Starts a rotation, unless one is under way. It is done when [`Keys::rotation`] is absent.
    pub async fn rotate_keys(&self) -> Answer<Keys> {
        self.bare(Method::POST, "/v1/keys/rotate").await
    }

    pub async fn revoke_key(&self, kid: &KeyId) -> Answer<Keys> {
        self.bare(Method::DELETE, &format!("/v1/keys/{kid}")).await
    }

    pub async fn replace_keys(&self) -> Answer<Keys> {
        self.bare(Method::POST, "/v1/keys/replace").await
    }

    /// Streams a copy of control's store into `file`, and tells `progress` the bytes so far.
    pub async fn backup(&self, file: &mut (impl AsyncWrite + Unpin), progress: impl Fn(u64)) -> Answer<u64> {
        let response = self.0.within(LIMIT, self.0.send(Method::POST, "/v1/backup", HeaderMap::new(), Vec::new()));
        let mut body = self.0.accepted(response.await?).await?.into_body();
        let unwritable = |error| Error::Setting(format!("cannot write the backup: {error}"));
        let mut size = 0;
        while let Some(frame) = body.frame().await {
            let data = frame.map_err(|error| self.0.unreachable(&error))?.into_data().unwrap_or_default();
            file.write_all(&data).await.map_err(unwritable)?;
            size += data.len() as u64;
            progress(size);
        }
        file.flush().await.map_err(unwritable)?;
        Ok(size)
    }

    async fn all<T: DeserializeOwned>(&self, path: &str) -> Answer<Vec<T>> {
        let (mut items, mut after) = (Vec::new(), Some(String::new()));
        while let Some(cursor) = after {
            let page: Page<T> = self.bare(Method::GET, &format!("{path}?limit=1000&after={cursor}")).await?;
            items.extend(page.items);
            after = page.next;
        }
        Ok(items)
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Answer<T> {
        self.with(Method::POST, path, body).await
    }

    async fn with<T: DeserializeOwned>(&self, method: Method, path: &str, body: &impl Serialize) -> Answer<T> {
        self.0.call(method, path, Some(body), LIMIT).await
    }

    async fn bare<T: DeserializeOwned>(&self, method: Method, path: &str) -> Answer<T> {
        self.0.call(method, path, None::<&()>, LIMIT).await
    }
}
