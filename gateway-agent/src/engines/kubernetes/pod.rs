//! What a pod's JSON says about one container's CPU, and the patch that changes it.

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use weir_model::pipeline::LEAST_MILLICORES;

use crate::engines::http::{items, text};

/// Both values are in millicores. They are stored on disk.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Cpu {
    #[prost(uint32, tag = "1")]
    pub request: u32,
    #[prost(uint32, tag = "2")]
    pub limit: u32,
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub node: String,
    pub address: String,
    pub container: String,
    /// The container runtime gives this id, which changes when the container restarts.
    pub container_id: String,
    pub asked: Cpu,
    /// The kubelet reports this limit as the one in force.
    pub limit_in_force: Option<u32>,
    /// This says why the kubelet has not carried out the last resize.
    pub obstacle: Option<String>,
    is_guaranteed: bool,
}

/// The API server writes CPU in whole cores, in millicores or, from a thousand cores, with `k`.
fn millicores(quantity: &Value) -> Option<u32> {
    let written = quantity.as_str()?;
    let scaled = [("m", 1.0), ("k", 1e6), ("", 1e3)].into_iter();
    let mut values =
        scaled.filter_map(|(suffix, scale)| Some(written.strip_suffix(suffix)?.parse::<f64>().ok()? * scale));
    values.next().map(|value| value.ceil() as u32)
}

/// Returns whether a pod runs, is past its startup probes, and is not being deleted.
pub fn is_live(pod: &Value) -> bool {
    let is_starting = |container: &Value| container["started"] == false;
    pod["status"]["phase"] == "Running"
        && pod["metadata"]["deletionTimestamp"].is_null()
        && !items(&pod["status"]["containerStatuses"]).iter().any(is_starting)
}

impl Pod {
    /// Reads a pod. An error says why it cannot be resized in place.
    pub fn read(pod: &Value, container: Option<&str>) -> anyhow::Result<Pod> {
        let (name, status) = (text(&pod["metadata"]["name"]), &pod["status"]);
        let spec = match (items(&pod["spec"]["containers"]), container) {
            (all, Some(wanted)) => all
                .iter()
                .find(|own| own["name"] == wanted)
                .with_context(|| format!("pod {name} has no container `{wanted}`"))?,
            ([only], None) => only,
            _ => bail!("pod {name} has several containers; name one in `container`"),
        };
        let limit = millicores(&spec["resources"]["limits"]["cpu"]);
        let limit = limit.with_context(|| format!("pod {name} has no CPU limit, and one that was added could not be taken away again; give it one"))?;
        let restarts =
            |policy: &Value| policy["resourceName"] == "cpu" && policy["restartPolicy"] == "RestartContainer";
        ensure!(
            !items(&spec["resizePolicy"]).iter().any(restarts),
            "pod {name} restarts when its CPU is resized; change its `resizePolicy`"
        );
        let running = items(&status["containerStatuses"])
            .iter()
            .find(|own| own["name"] == spec["name"])
            .unwrap_or(&Value::Null);
        let is_obstacle = |condition: &&Value| {
            condition["status"] == "True"
                && (condition["type"] == "PodResizePending"
                    || (condition["type"] == "PodResizeInProgress" && condition["reason"] == "Error"))
        };
        let obstacle = |condition: &Value| {
            let reason = text(&condition["reason"]).to_lowercase().replace("error", "failing");
            format!("the resize of pod {name} is {reason}: {}", text(&condition["message"]))
        };
        Ok(Pod {
            name: name.to_owned(),
            uid: text(&pod["metadata"]["uid"]).to_owned(),
            node: text(&pod["spec"]["nodeName"]).to_owned(),
            address: text(&status["podIP"]).to_owned(),
            container: text(&spec["name"]).to_owned(),
            container_id: text(&running["containerID"]).rsplit('/').next().unwrap_or_default().to_owned(),
            asked: Cpu { request: millicores(&spec["resources"]["requests"]["cpu"]).unwrap_or(limit), limit },
            limit_in_force: millicores(&running["resources"]["limits"]["cpu"]),
            obstacle: items(&status["conditions"]).iter().find(is_obstacle).map(obstacle),
            is_guaranteed: status["qosClass"] == "Guaranteed",
        })
    }

    /// A resize may not change the QoS class. So a guaranteed pod's request follows its limit, and any
    /// other's stays below the limit if it was `found` so.
    pub fn resized(&self, found: Cpu, limit: u32) -> Cpu {
        let limit = limit.max(LEAST_MILLICORES);
        let request = match () {
            () if self.is_guaranteed => limit,
            () if found.request < found.limit => found.request.min(limit - 1),
            () => found.request.min(limit),
        };
        Cpu { request, limit }
    }
}

/// Builds a resize patch. It has the uid, so that it fails on a newer pod of the same name.
pub fn patch(uid: &str, container: &str, Cpu { request, limit }: Cpu) -> Value {
    let resources =
        json!({"requests": {"cpu": format!("{request}m")}, "limits": {"cpu": format!("{limit}m")}});
    json!({"metadata": {"uid": uid}, "spec": {"containers": [{"name": container, "resources": resources}]}})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(class: &str, container: Value) -> anyhow::Result<Pod> {
        Pod::read(
            &json!({"metadata": {"name": "a"}, "spec": {"containers": [container]}, "status": {"qosClass": class}}),
            None,
        )
    }

    #[test]
    fn a_resize_keeps_the_qos_class_and_gives_the_request_back_when_there_is_room() {
        let with = |class, request, limit| {
            pod(class, json!({"resources": {"requests": {"cpu": request}, "limits": {"cpu": limit}}}))
                .unwrap()
        };
        let requests = |pod: Pod| [200, 500, 3000].map(|limit| pod.resized(pod.asked, limit).request);
        assert_eq!(requests(with("Guaranteed", "1", "1")), [200, 500, 3000]);
        assert_eq!(requests(with("Burstable", "500m", "2")), [199, 499, 500]);
    }

    #[test]
    fn a_pod_that_cannot_be_resized_in_place_says_why() {
        assert!(pod("BestEffort", json!({})).unwrap_err().to_string().contains("has no CPU limit"));
        let policy = json!([{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]);
        let restarting = json!({"resources": {"limits": {"cpu": "1"}}, "resizePolicy": policy});
        assert!(pod("Burstable", restarting).unwrap_err().to_string().contains("restarts"));
    }
}
