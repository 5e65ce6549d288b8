//! Shows what each check makes of a credential, by making the checks that the proxy and netgtw make.

use axum::Json;
use axum::extract::State;
use hatchway_api::internal::{GrantAnswer, GrantRequest};
use hatchway_api::now;
use hatchway_api::operator::{Check, ExplainRequest, Explanation};
use hatchway_api::secret::TOKEN_PREFIX;
use hatchway_policy::route::Route;
use hatchway_policy::{Bundle, Execution, Mismatch, OperatorPolicy, Purpose, Reason, Rejection, SandboxId, Signed};
use utoipa_axum::routes;

use super::extract::{Body, Path};
use super::{Routes, Shared};
use crate::auth::Caller;
use crate::failure::Outcome;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(explain_credential))
}

/// Explain what becomes of a token or a capability
///
/// The verdicts come from control's own state. Nothing is sent to the sandbox, and nothing wakes it.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/explain", params(("id" = SandboxId, Path)), request_body = ExplainRequest,
    responses((status = OK, body = Explanation)),
)]
async fn explain_credential(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Body(ExplainRequest { credential, purpose }): Body<ExplainRequest>,
) -> Outcome<Json<Explanation>> {
    let mut db = control.store.read().await?;
    let (route, policy) = (caller.sandbox(&mut db, &id).await?.route(), db.rules().await?.policy);
    let credential = hatchway_api::Secret::from(credential.expose());
    let mut checks = Checks { made: Vec::new(), route, policy, purpose };
    let passed = if credential.expose().starts_with(TOKEN_PREFIX) {
        let request = GrantRequest { token: Some(credential.digest()), sandbox: id, purpose, first: false };
        checks.token(control.grant(db, &request).await?)
    } else {
        checks.capability(credential.expose(), &control.keys.load().bundle)
    };
    Ok(Json(Explanation { admitted: passed.is_some(), checks: checks.made }))
}

struct Checks {
    made: Vec<Check>,
    route: Route,
    policy: OperatorPolicy,
    purpose: Purpose,
}

impl Checks {
    fn token(&mut self, answer: GrantAnswer) -> Option<()> {
        let granted = match answer {
            GrantAnswer::Granted(granted) => granted.token.ok_or(Reason::NoCredential.into()),
            GrantAnswer::Denied(reason) => Err(reason.into()),
        };
        self.note("token", granted, |token| format!("{}, good until {}", token.id, token.expires))?;
        self.profile()?;
        let state = self.route.state;
        let (verdict, detail) = match self.route.running() {
            Some(placed) => ("admit", describe(&placed.execution)),
            None => ("hold", format!("the sandbox is {state}, and its wake mode is {}", self.route.wake)),
        };
        let reason = self.route.running().is_none().then(|| state.to_string());
        self.made.push(Check { check: "execution".into(), verdict: verdict.into(), reason, detail });
        self.route.running().map(drop)
    }

    fn capability(&mut self, text: &str, bundle: &Bundle) -> Option<()> {
        let signed = self.note("signature", Signed::verify(text, bundle), |signed| format!("key {}", signed.kid()))?;
        let claims = signed.claims();
        self.note("time", signed.check(bundle, now()), |_| format!("good until {}", claims.expires()))?;
        let named = &claims.execution;
        let own = if named.sandbox == self.route.sandbox { Ok(()) } else { Err(Reason::Sandbox.into()) };
        self.note("sandbox", own, |()| named.sandbox.id.to_string())?;
        let covered = claims.purpose.covers(self.purpose).map_err(Rejection::from);
        self.note("purpose", covered, |()| "as asked".into())?;
        self.profile()?;

        let state = self.route.state;
        let current = self.route.running().map(|placed| placed.execution.clone());
        let absent = if self.route.placement.is_some() { Mismatch::Draining } else { Mismatch::Retired };
        let same = current.as_ref().map_or(Err(absent.into()), |current| named.compare(current));
        let passed = self.note("execution", same, |()| describe(named));
        if let (None, Some(check)) = (passed, self.made.last_mut()) {
            let now = current
                .map_or_else(|| format!("the sandbox is {state}"), |now| format!("current is {}", describe(&now)));
            check.detail = format!("it names {}; {now}", describe(named));
        }
        passed
    }

    fn profile(&mut self) -> Option<()> {
        let open = self.route.profile.allows(&self.policy, self.purpose).map_err(Rejection::from);
        self.note("profile", open, |()| "the port is open for this protocol".into())
    }

    fn note<T>(&mut self, check: &str, result: Result<T, Rejection>, detail: impl FnOnce(&T) -> String) -> Option<T> {
        let (verdict, reason, detail) = match &result {
            Ok(value) => ("admit", None, detail(value)),
            Err(rejection) => (rejection.verdict(), Some(rejection.reason().into()), rejection.explanation().into()),
        };
        self.made.push(Check { check: check.into(), verdict: verdict.into(), reason, detail });
        result.ok()
    }
}

fn describe(Execution { generation, worker, activation, attempt, .. }: &Execution) -> String {
    format!("generation {generation} on {worker}, activation {activation}, attempt {attempt}")
}
