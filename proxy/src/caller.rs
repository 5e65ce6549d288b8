//! Finds the grant that a request is checked against, by whichever credential it brings, or by none.

use std::sync::Arc;

use hatchway_api::guest::Operation;
use hatchway_api::guest::files::Query;
use hatchway_api::internal::{SignedUrl, UrlSigner, path};
use hatchway_api::{Code, Digest};
use hatchway_policy::exposure::Fetch;
use hatchway_policy::grant::Lapse;
use hatchway_policy::route::Route;
use hatchway_policy::{Access, Protocol, Purpose, Reason, Rejection, SandboxId};
use tokio::time::timeout;

use crate::credential::Credential;
use crate::grants::{Entry, Key, Standing, Want};
use crate::metrics::HOT;
use crate::refusal::Refusal;
use crate::renewal::FIRST_CALL_LIMIT;
use crate::target::Target;
use crate::visit::Visit;

/// No stranger is ever granted this, so its entry only follows the sandbox's route.
const LOOKOUT: Purpose = Purpose::Control { access: Access::Read };

/// A credential that control has vouched for. Whether it admits the request is still to be checked.
pub struct Caller {
    pub entry: Arc<Entry>,
    pub route: Arc<Route>,
    /// Whether control had to be asked.
    pub waited: bool,
}

impl Caller {
    fn of(entry: Arc<Entry>, waited: bool) -> Result<Self, Denial> {
        let route = match &**entry.standing.load() {
            Standing::Granted(_) => entry.sandbox.route().clone(),
            Standing::Denied(rejection) => return Err(Denial::Rejected(*rejection)),
            Standing::Overdrawn(overdrawn) => return Err(Refusal::from(*overdrawn).into()),
            Standing::Unknown => None,
        };
        Ok(Self { route: route.ok_or_else(Refusal::control_unreachable)?, entry, waited })
    }
}

impl Visit {
    /// What [`Visit::identify`] would find, for a credential in a header whose grant is at hand.
    pub fn recognise(&self, credential: &Credential<'_>, target: &Target<'_>) -> Option<Caller> {
        let Credential::Header(text) = credential else { return None };
        let caller = Caller::of(self.find(Key::Presented(text), &target.sandbox, target.purpose)?, false).ok()?;
        target.purpose.port().is_none_or(|port| !caller.route.profile.only_h2c(port)).then_some(caller)
    }

    pub async fn identify<'a>(
        &self,
        credential: &Credential<'_>,
        target: &Target<'_>,
        fetch: impl FnOnce() -> Fetch<'a>,
    ) -> Result<Caller, Refusal> {
        let identified = match credential {
            Credential::Header(text) => self.enter(Key::Presented(text), target).await,
            Credential::Link(text) => self.enter_as_browser(text, target).await,
            Credential::Cookie(text) => self.enter_by_cookie(text, target, fetch()).await,
            Credential::Signed(signer) => self.enter(Key::Vouched(*signer), target).await,
            Credential::None => self.enter_public(target).await,
        };
        identified.map_err(|denial| match denial {
            Denial::Rejected(rejection) => {
                HOT.checkpoint.rejected(rejection);
                Refusal::rejected(rejection)
            }
            Denial::Other(refusal) => refusal,
        })
    }

    /// The route of a sandbox, for someone who has shown nothing.
    pub async fn look_out(&self, sandbox: &str) -> Result<Arc<Route>, Denial> {
        Ok(self.enter_for(Key::Nobody, sandbox, LOOKOUT).await?.route)
    }

    async fn enter_public(&self, target: &Target<'_>) -> Result<Caller, Denial> {
        if !self
            .look_out(&target.sandbox)
            .await?
            .exposure
            .is_public(&self.core.proxy.node.trust().rules.policy, target.purpose)
        {
            return Err(Reason::NoCredential.into());
        }
        self.enter(Key::Nobody, target).await
    }

    /// Checked in full here, since a link is redirected, and a cookie passed over, before anything is sent.
    async fn enter_as_browser(&self, token: &str, target: &Target<'_>) -> Result<Caller, Denial> {
        let caller = self.enter(Key::Presented(token), target).await?;
        match caller.entry.sustain(&self.core.proxy.node.trust()) {
            Err(Lapse::Rejected(rejection)) => Err(Denial::Rejected(rejection)),
            _ if caller.entry.token.get().is_some_and(|token| !token.is_for_one_port) => Err(Reason::WideLink.into()),
            _ => Ok(caller),
        }
    }

    /// A browser sends its cookie unasked, so one that is no good must not shut it out of a public port.
    async fn enter_by_cookie(&self, token: &str, target: &Target<'_>, fetch: Fetch<'_>) -> Result<Caller, Denial> {
        let denial = match self.enter_as_browser(token, target).await {
            Ok(caller) if caller.route.exposure.honours_cookie(fetch) => return Ok(caller),
            Ok(_) => Reason::Origin.into(),
            Err(denial) => denial,
        };
        self.enter_public(target).await.map_err(|_| denial)
    }

    /// On a port that allows only `h2c`, that is what a plain request is.
    async fn enter(&self, key: Key<'_>, target: &Target<'_>) -> Result<Caller, Denial> {
        let sandbox = &*target.sandbox;
        let Purpose::ServicePort { port, protocol: Protocol::Http } = target.purpose else {
            return self.enter_for(key, sandbox, target.purpose).await;
        };
        let entered = self.enter_for(key, sandbox, target.purpose).await;
        let is_h2c = match &entered {
            Ok(caller) => caller.route.profile.only_h2c(port),
            Err(Denial::Rejected(Rejection::Deny(Reason::Protocol))) => {
                self.look_out(sandbox).await.is_ok_and(|route| route.profile.only_h2c(port))
            }
            Err(_) => false,
        };
        if is_h2c {
            self.enter_for(key, sandbox, Purpose::ServicePort { port, protocol: Protocol::H2c }).await
        } else {
            entered
        }
    }

    async fn enter_for(&self, key: Key<'_>, sandbox: &str, purpose: Purpose) -> Result<Caller, Denial> {
        let (entry, waited) = match self.find(key, sandbox, purpose) {
            Some(entry) if !entry.is_unknown() => (entry, false),
            found => (Box::pin(self.enquire(found, key, sandbox, purpose)).await?, true),
        };
        Caller::of(entry, waited)
    }

    fn find(&self, key: Key<'_>, sandbox: &str, purpose: Purpose) -> Option<Arc<Entry>> {
        let digest = match key {
            Key::Presented(text) => self.last_credential.digest(text.as_bytes()),
            key => key.digest(sandbox),
        };
        self.core.proxy.grants.find(&digest, sandbox, purpose)
    }

    /// Has control asked about a credential, unless that is under way, and waits for its answer.
    async fn enquire(
        &self,
        found: Option<Arc<Entry>>,
        key: Key<'_>,
        sandbox: &str,
        purpose: Purpose,
    ) -> Result<Arc<Entry>, Denial> {
        let _turn = self.conduct.turn_to_check().await?;
        let entry = match found {
            Some(entry) => entry,
            None => self.core.proxy.enrol(key, sandbox, purpose).await?,
        };
        if entry.is_unknown() {
            entry.resolve(Want::Renewal).await;
        }
        Ok(entry)
    }

    /// The token that signed a file's URL, and its sandbox. Only control can tell, since only it can make the token again.
    pub async fn signer(
        &self,
        sandbox: Option<&str>,
        operation: Operation,
        query: Query,
    ) -> Result<(Digest, SandboxId), Refusal> {
        let request = SignedUrl { sandbox: sandbox.and_then(|id| id.parse().ok()), access: operation.access(), query };
        let _turn = self.conduct.turn_to_check().await?;
        let asking = timeout(FIRST_CALL_LIMIT, async {
            let _turn = self.core.proxy.grants.first_calls.acquire().await;
            self.core.proxy.node.call::<Option<UrlSigner>>(path::SIGNER, &request).await.ok()
        });
        let signer = asking.await.ok().flatten().ok_or_else(Refusal::control_unreachable)?;
        let wrong = Refusal::new(Code::Unauthorized, "url_signature", "the URL's signature is wrong or has expired");
        signer.map(|UrlSigner { token, sandbox }| (token, sandbox)).ok_or(wrong)
    }
}

/// Kept apart until it is final, so that a request is counted once.
pub enum Denial {
    Rejected(Rejection),
    Other(Refusal),
}

impl From<Reason> for Denial {
    fn from(reason: Reason) -> Self {
        Self::Rejected(reason.into())
    }
}

impl From<Refusal> for Denial {
    fn from(refusal: Refusal) -> Self {
        Self::Other(refusal)
    }
}
