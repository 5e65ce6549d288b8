//! Lets a pod join with its service-account token. The API server vouches for the token, and for the pod that it is of.

use anyhow::{Context, Result};
use hatchway_api::peer::{NamespaceTenant, POD_AUDIENCE, Pod, ReceiverRole};
use hatchway_api::{Code, Secret};
use hatchway_policy::Name;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::Api;

use crate::failure::{Outcome, fail};

#[derive(Debug, Clone, clap::Args)]
#[group(skip)]
pub struct Settings {
    /// Pods in this Kubernetes namespace may join as netgtw, and serve this tenant's sandboxes
    #[arg(long = "namespace", value_name = "NAMESPACE=TENANT", value_delimiter = ',')]
    namespaces: Vec<NamespaceTenant>,
    /// Pods with this service account may join as proxies
    #[arg(long, value_name = "NAMESPACE:NAME")]
    proxy_service_account: Option<String>,
}

pub struct Pods {
    settings: Settings,
    reviews: Option<Api<TokenReview>>,
}

impl Pods {
    pub async fn new(settings: Settings) -> Result<Self> {
        let mut reviews = None;
        if !settings.namespaces.is_empty() || settings.proxy_service_account.is_some() {
            reviews =
                Some(Api::all(kube::Client::try_default().await.context("cannot find Kubernetes; set KUBECONFIG")?));
        }
        Ok(Self { settings, reviews })
    }

    /// The tenant whose sandboxes it may serve.
    pub fn tenant_of(&self, pod: &Pod) -> Option<&Name> {
        self.settings.namespaces.iter().find(|mapped| mapped.namespace == pod.namespace).map(|mapped| &mapped.tenant)
    }

    pub async fn vouch(&self, token: &Secret, role: ReceiverRole, name: &Name) -> Outcome<Pod> {
        let unknown = || {
            fail(
                Code::Unauthorized,
                format!("this is no join token, and no live pod's token for the audience {POD_AUDIENCE}"),
            )
        };
        let spec =
            TokenReviewSpec { audiences: Some(vec![POD_AUDIENCE.into()]), token: token.expose().to_owned().into() };
        let review = TokenReview { spec, ..TokenReview::default() };
        let reviewed = self.reviews.as_ref().ok_or_else(unknown)?.create(&Default::default(), &review).await;
        let reviewed = reviewed.map_err(|error| {
            hatchway_node::limited!(warn, %error, "cannot have a token reviewed");
            fail(Code::Unavailable, "Kubernetes did not review the token; control's log has the cause")
        })?;
        let (account, pod) = subject(reviewed).ok_or_else(unknown)?;
        let may_join = match role {
            ReceiverRole::Netgtw => self.tenant_of(&pod).is_some(),
            ReceiverRole::Proxy => self.settings.proxy_service_account.as_ref() == Some(&account),
        };
        if !may_join {
            return Err(fail(Code::Forbidden, format!("control was not told to let {account} join as a {role}")));
        }
        if *name != pod.receiver() {
            return Err(fail(Code::Forbidden, format!("this pod may join only under the name {}", pod.receiver())));
        }
        Ok(pod)
    }
}

/// The service account, as `NAMESPACE:NAME`, and the pod.
fn subject(review: TokenReview) -> Option<(String, Pod)> {
    let status = review.status.filter(|status| status.authenticated == Some(true))?;
    status.audiences?.iter().find(|audience| *audience == POD_AUDIENCE)?;
    let user = status.user?;
    let account = user.username?.strip_prefix("system:serviceaccount:")?.to_owned();
    let of_pod =
        |what: &str| user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/pod-{what}"))?.first().cloned();
    let pod =
        Pod { namespace: account.split_once(':')?.0.into(), name: of_pod("name")?, uid: of_pod("uid")?.parse().ok()? };
    Some((account, pod))
}
