//! A proxy or a worker as a member of one control's fleet.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::Guard;
use backon::{ExponentialBuilder, Retryable};
use hatchway_api::internal::{Certified, JoinRequest, RenewRequest, path};
use hatchway_api::operator::JoinToken;
use hatchway_api::peer::{CONTROL_NAME, Peer, ReceiverRole};
use hatchway_api::{Code, now};
use hatchway_client::transport::tls_client;
use hatchway_client::{Error, Transport};
use hatchway_policy::bundle::JwkSet;
use hatchway_policy::{Name, Reason, Rejection, Signed};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::identity::{self, Anonymous, Identity, LiveCertificate};
use crate::trust::LiveTrust;
use crate::{Trust, feed, files, metrics};

const CALL_LIMIT: Duration = Duration::from_secs(5);
/// Unknown key ids cause at most one fetch of the bundle in this time.
const FETCH_SPACING: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, clap::Args)]
pub struct ReceiverSettings {
    /// Control's URL, such as https://control.example:7400, or those of its replicas with commas between them
    #[arg(long, value_name = "URL")]
    pub control: String,
    /// This part's name, unique in the fleet
    #[arg(long)]
    pub name: Name,
    /// Where it keeps its certificate, its key bundle and its records
    #[arg(long = "state-dir", value_name = "DIR")]
    pub dir: PathBuf,
    /// A file that holds a join token. Read only when it has no good certificate
    #[arg(long, value_name = "FILE")]
    pub join_token_file: Option<PathBuf>,
    /// In a pod, a file with its service account's token for the audience `hatchway`, in place of a join token
    #[arg(long, value_name = "FILE", conflicts_with = "join_token_file", requires = "control_ca_file")]
    pub service_account_token_file: Option<PathBuf>,
    /// Control's ca.pem, which a join token has within it and a pod's token has not
    #[arg(long, value_name = "FILE")]
    pub control_ca_file: Option<PathBuf>,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    pub metrics: SocketAddr,
}

pub struct Node {
    pub peer: Peer,
    pub(crate) address: Option<String>,
    pub(crate) trust: LiveTrust,
    /// The feed has a connection of its own, so that no amount of other calls delays a revocation.
    pub(crate) feed: Transport,
    calls: Transport,
    roots: Arc<RootCertStore>,
    certificate: Arc<LiveCertificate>,
    last_fetch: Mutex<Instant>,
}

impl Node {
    /// Joins if it must. With a certificate and a bundle on disk it starts whether or not control is up.
    /// `address` is where it is reached. The caller has claimed its directory.
    pub async fn start(settings: &ReceiverSettings, role: ReceiverRole, address: Option<String>) -> Result<Arc<Self>> {
        files::make_dir(&settings.dir)?;
        let identity_path = settings.dir.join("identity.json");
        let trust_path = settings.dir.join("trust.json");
        let stored = files::load::<Identity>(&identity_path)?.filter(|stored| stored.certified.expires > now());
        let identity = match stored {
            Some(stored) if !is_revoked(settings, &stored).await => stored,
            _ => {
                let identity = join(settings, role).await?;
                files::save(&identity_path, &identity)?;
                identity
            }
        };
        let peer = identity.certified.peer.clone();
        ensure!(
            peer.name == settings.name && peer.role == role,
            "{} belongs to the {} {}; give another --state-dir",
            settings.dir.display(),
            peer.role,
            peer.name
        );

        let roots = identity::roots(&identity.ca_der)?;
        let certificate = LiveCertificate::new(identity.certified_key()?);
        let transport = || to_control(settings, identity::client_config(roots.clone(), certificate.clone()));
        let (feed, calls) = (transport()?, transport()?);
        let trust = match files::load(&trust_path)? {
            Some(trust) => trust,
            None => (|| feed::first_trust(&feed, address.clone()))
                .retry(patience())
                .await
                .context("cannot get the key bundle")?,
        };
        let trust = LiveTrust::new(trust, trust_path);
        trust.save().await?;
        let last_fetch = Mutex::new(Instant::now());
        let node = Arc::new(Self { peer, address, trust, feed, calls, roots, certificate, last_fetch });
        tokio::spawn(node.clone().keep_certified(identity, identity_path));
        Ok(node)
    }

    pub fn trust(&self) -> Guard<Arc<Trust>> {
        self.trust.get()
    }

    pub fn trust_changes(&self) -> watch::Receiver<()> {
        self.trust.changes()
    }

    pub fn client_config(&self) -> ClientConfig {
        identity::client_config(self.roots.clone(), self.certificate.clone())
    }

    /// To control, showing no certificate.
    pub fn as_stranger(&self, settings: &ReceiverSettings) -> Result<Transport> {
        to_control(settings, tls_client().with_root_certificates(self.roots.clone()).with_no_client_auth())
    }

    pub fn server_config(&self) -> Result<ServerConfig> {
        identity::server_config(self.roots.clone(), self.certificate.clone(), Anonymous::Refused)
    }

    pub async fn call<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, Error> {
        self.calls.call_any(path, body, CALL_LIMIT).await
    }

    /// Checks a signature. An unknown key causes one fetch of the bundle, which concurrent callers share.
    pub async fn verify(&self, capability: &str) -> Result<Signed, Rejection> {
        let verify = || Signed::verify(capability, &self.trust().bundle);
        let asked = Instant::now();
        match verify() {
            Err(Rejection::Deny(Reason::UnknownKey)) => {}
            verified => return verified,
        }
        let mut last_fetch = self.last_fetch.lock().await;
        if *last_fetch < asked {
            sleep_until(*last_fetch + FETCH_SPACING).await;
            *last_fetch = Instant::now();
            let limit = Duration::from_secs(1);
            if let Ok(set) = self.calls.call::<JwkSet>(http::Method::GET, path::BUNDLE, None::<&()>, limit).await {
                // The feed may have overtaken this fetch, which is no fault of the bundle's.
                if set.serial > self.trust().bundle.serial() {
                    self.trust.offer_bundle(set).await;
                }
            }
        }
        drop(last_fetch);
        verify()
    }

    async fn keep_certified(self: Arc<Self>, mut identity: Identity, path: PathBuf) {
        loop {
            metrics::set_certificate_expiry("internal", identity.certified.expires);
            // In steps, since the monotonic clock stops while a host is suspended.
            while now() < identity.certified.renew_at {
                sleep(identity.certified.renew_at.since(now()).min(Duration::from_secs(600))).await;
            }
            let renewal = async {
                let (key, request) = identity::key_and_request()?;
                let certified = self.call(path::RENEW, &RenewRequest { request }).await?;
                let renewed = Identity { certified, key, ca_der: identity.ca_der.clone() };
                let certified_key = renewed.certified_key()?;
                files::save_async(&path, &renewed).await?;
                self.certificate.replace(certified_key);
                anyhow::Ok(renewed)
            };
            match renewal.await {
                Ok(renewed) => {
                    tracing::info!(expires = %renewed.certified.expires, "renewed the internal certificate");
                    identity = renewed;
                }
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot renew the internal certificate"),
            }
            let left = identity.certified.expires.since(now());
            sleep((left / 20).clamp(Duration::from_millis(500), Duration::from_secs(30))).await;
        }
    }
}

fn to_control(settings: &ReceiverSettings, tls: ClientConfig) -> Result<Transport> {
    ensure!(
        settings.control.split(',').all(|url| url.trim().starts_with("https://")),
        "--control must begin with https://"
    );
    Ok(Transport::to_any(&settings.control, tls, Some(ServerName::try_from(CONTROL_NAME)?))?)
}

/// About half a minute, for a control that is starting too.
fn patience() -> ExponentialBuilder {
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50));
    delays.with_max_delay(Duration::from_secs(2)).with_max_times(20)
}

/// Asked only when there is a token to join again with, and only a plain answer from control counts.
async fn is_revoked(settings: &ReceiverSettings, stored: &Identity) -> bool {
    let ask = async {
        settings
            .join_token_file
            .as_ref()
            .or(settings.service_account_token_file.as_ref())
            .filter(|file| file.exists())?;
        let own = LiveCertificate::new(stored.certified_key().ok()?);
        let control = to_control(settings, identity::client_config(identity::roots(&stored.ca_der).ok()?, own)).ok()?;
        control.call_any::<()>(path::WELCOME, &(), Duration::from_millis(500)).await.err()?.code()
    };
    ask.await == Some(Code::Unauthorized)
}

fn join_token(settings: &ReceiverSettings) -> Result<JoinToken> {
    if let Some((token, ca)) = settings.service_account_token_file.as_ref().zip(settings.control_ca_file.as_ref()) {
        let ca_der = CertificateDer::from_pem_slice(files::read_text(ca)?.as_bytes());
        let ca_der = ca_der.with_context(|| format!("cannot use {}", ca.display()))?.to_vec();
        return Ok(JoinToken { secret: files::read_secret(token)?, ca_der });
    }
    let file = settings.join_token_file.as_ref().context(
        "it has no good certificate; make a token with `hatchway join-token`, and name its file with --join-token-file",
    )?;
    let token = files::read_secret(file)?;
    token.expose().parse().with_context(|| format!("cannot use {}", file.display()))
}

async fn join(settings: &ReceiverSettings, role: ReceiverRole) -> Result<Identity> {
    let token = join_token(settings)?;
    let tls = tls_client().with_root_certificates(identity::roots(&token.ca_der)?).with_no_client_auth();
    let control = to_control(settings, tls)?;
    let (key, request) = identity::key_and_request()?;
    let request = JoinRequest { token: token.secret, role, name: settings.name.clone(), request };
    let certified: Certified = (|| control.call_any(path::JOIN, &request, CALL_LIMIT))
        .retry(patience())
        .when(|error| matches!(error, Error::Unreachable { .. }) || error.code() == Some(Code::Unavailable))
        .await
        .context("cannot join")?;
    tracing::info!(id = certified.peer.id, "joined");
    Ok(Identity { certified, key, ca_der: token.ca_der })
}
