//! The two calls that Weir makes to a Kubernetes API server.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use weir_model::catalog;
use weir_operators::connectors::tls;

use crate::engines::{
    Args,
    http::{Call, Http, text},
};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct Api {
    http: Http,
    url: String,
    credentials: PathBuf,
}

pub fn authority(host: &str, port: &str) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

impl Api {
    /// Only the agent's settings name the server, so that no pipeline can send the token elsewhere.
    pub fn new(args: &Args) -> anyhow::Result<Api> {
        let in_cluster = || {
            let [host, port] =
                ["HOST", "PORT"].map(|part| std::env::var(format!("KUBERNETES_SERVICE_{part}")).ok());
            Some(format!("https://{}", authority(&host?, &port?)))
        };
        let url = args
            .kube_api
            .clone()
            .or_else(in_cluster)
            .context("the agent is not in a pod; start it with --kube-api")?;
        ensure!(url.starts_with("https://"), "--kube-api must be an https:// URL");
        let credentials = args.kube_credentials.clone().unwrap_or(SERVICE_ACCOUNT.into());
        let ca = credentials.join("ca.crt");
        let trusted = std::fs::read(&ca).map_err(Into::into).and_then(|pem| tls::trusting(&pem));
        let http = Http::new(Some(trusted.with_context(|| format!("cannot use {}", ca.display()))?))?;
        Ok(Api { http, url: url.trim_end_matches('/').to_owned(), credentials })
    }

    async fn call(&self, path: String, patch: Option<Value>) -> anyhow::Result<Value> {
        // The token is read each time, since the kubelet replaces it before it expires.
        let token = self.credentials.join("token");
        let token =
            std::fs::read_to_string(&token).with_context(|| format!("cannot read {}", token.display()))?;
        let mut call =
            Call::get(format!("{}/api/v1/namespaces/{path}", self.url), Some(token.trim().to_owned()));
        if let Some(patch) = patch {
            (call.method, call.body) =
                (Method::PATCH, Some(("application/strategic-merge-patch+json", patch.to_string().into())));
        }
        let answer = self.http.call(call).await?;
        let body = answer.json().context("cannot use the Kubernetes API")?;
        ensure!(
            answer.status.is_success(),
            "Kubernetes answers {}: {:.400}",
            answer.status,
            text(&body["message"])
        );
        Ok(body)
    }

    /// Lists pods from the server's cache, since every node asks all the time.
    pub async fn list(&self, config: &catalog::Pods, node: Option<&str>) -> anyhow::Result<Value> {
        let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let labels: Vec<String> =
            config.selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let on_node = node
            .map(|node| format!("&fieldSelector={}", encoded(&format!("spec.nodeName={node}"))))
            .unwrap_or_default();
        self.call(
            format!(
                "{}/pods?resourceVersion=0&labelSelector={}{on_node}",
                config.namespace,
                encoded(&labels.join(","))
            ),
            None,
        )
        .await
    }

    pub async fn resize(&self, config: &catalog::Pods, pod: &str, patch: Value) -> anyhow::Result<Value> {
        let resized = self.call(format!("{}/pods/{pod}/resize", config.namespace), Some(patch)).await;
        resized.with_context(|| format!("cannot resize pod {pod}"))
    }
}
