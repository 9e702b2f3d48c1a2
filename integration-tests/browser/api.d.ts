// The parts of proto/weir/v1 that the dashboard reads, as proto3 JSON.
declare namespace Api {
  type Uint64 = string;
  type Timestamp = string;
  type DecisionFilter = `DECISION_FILTER_${"UNSPECIFIED" | "ACTIONS" | "MOVES"}`;
  type PageRequest = { pageSize: number; pageToken?: string };

  interface Methods {
    GetStatus: { request: { pipeline?: string; brief?: boolean; nearby?: boolean }; response: Status };
    GetRollout: { request: { name: string }; response: { rollout: Rollout; revisions: Revision[] } };
    ListDecisions: { request: PageRequest & { pipeline: string; filter: DecisionFilter }; response: DecisionPage };
    GetDecision: { request: { id: Uint64; withInputs?: boolean }; response: DecisionDetail };
    ExplainPipeline: { request: { pipeline: string }; response: PipelineExplanation };
    GetHistory: { request: { pipeline: string; sinceSeconds?: number }; response: History };
    GetSavings: { request: { pipeline: string; sinceSeconds: number }; response: SavingsReport };
    GetIdentity: { request: Record<string, never>; response: Identity };
  }

  type Identity = { name: string; expiresAt?: Timestamp; signedIn?: boolean; grants: Grant[] };
  type Grant = { teams: string[]; sites: Record<string, string> };

  type Status = { nodes: NodeStatus[]; pipelines: PipelineStatus[]; rollouts: Rollout[]; warnings: string[] };

  interface Rollout {
    name: string;
    revision: Uint64;
    state: string;
    instances: InstanceStatus[];
    hasForEach: boolean;
    haltReason: string;
  }

  type InstanceStatus = { name: string; site: string; state: string; revision: Uint64; reason: string };
  type Revision = { number: Uint64; time: Timestamp; pipeline: Pipeline; state: string; restores: Uint64 };
  type RolloutPolicy = { batch?: number; soakSeconds?: number; maxFailures: number };

  interface NodeStatus {
    name: string;
    labels: Record<string, string>;
    state: string;
    agent?: { site: string; capacityMillicores: number };
    capacity?: { millicores: number; memoryBytes: Uint64 };
  }

  interface PipelineStatus {
    deployment: Deployment;
    state: `PIPELINE_STATE_${"UNSPECIFIED" | "STARTING" | "RUNNING" | "MIGRATING" | "DEGRADED"}`;
    problems: string[];
    warnings: string[];
    workers: Record<string, { operators: Record<string, { error: string }> }>;
    metrics?: { shedPerSecond: number; workers: WorkerMetrics[]; operators: OperatorMetrics[] };
    finding?: Finding;
    figures?: Figures;
    rejections?: Rejections;
    paused?: boolean;
  }

  interface Rejections {
    operator: string;
    count: Uint64;
    share: number;
    reason: string;
    lastTime?: Timestamp;
    severe: boolean;
  }

  interface Deployment {
    uid: string;
    revision: Uint64;
    shedding: boolean;
    appliedRevision: Uint64;
    pipeline: Pipeline;
    operators: Record<string, Ownership>;
    partners: Record<string, { operators: Record<string, Ownership> }>;
  }

  interface Pipeline {
    name: string;
    mode: string;
    team: string;
    operators: Operator[];
    streams: Stream[];
    forEach?: { labels: Record<string, string> };
    rollout?: RolloutPolicy;
    engine?: { kind: string };
    part?: { of: string; site: string; crossings: Stream[] };
  }

  type Ownership = { node: string; held: boolean; move?: { from: string; to: string; phase: string } };
  // `farLink` and `crossing` are the map's own, for what it draws of another deployment.
  type Operator = { name: string; kind: string; pin: string; farLink?: string };
  type Stream = { from: string; to: string; outputs: string[]; crossing?: { receiver: string; perSecond?: number } };
  type Finding = { kind: string; message: string };
  type WorkerMetrics = { node: string; limitMillicores: number; usedMillicores: number };

  interface OperatorMetrics {
    name: string;
    processedPerSecond: number;
    outputSizeBytes?: number;
    selectivity?: number;
    outputShares: Record<string, number>;
    levels?: { backlogEvents: Uint64; stateBytes: Uint64; totals?: { rejected: Uint64 } };
  }

  interface Figures {
    p95Seconds?: number;
    objectiveSeconds?: number;
    late?: boolean;
    offeredPerSecond?: number;
    backlogEvents?: number;
    wanBytesPerSecond?: number;
    limitMillicores?: number;
    usedMillicores?: number;
  }

  type History = { points: HistoryPoint[]; intervalSeconds: number };
  type HistoryPoint = { time: Timestamp; figures?: Figures; priorities: PriorityPoint[]; workers: WorkerPoint[] };
  type PriorityPoint = { priority: string; p95Seconds: number; objectiveSeconds: number; sink: string };
  type WorkerPoint = { node: string; limitMillicores: number; usedMillicores: number };

  interface PipelineExplanation {
    latency?: { sink: string; stages: Stage[]; total?: Delays; summary: string };
    tuner?: TunerModel;
    warnings: string[];
  }

  type Stage = { operator: string; node: string; fromNode: string; delays?: Delays };
  type Delays = Record<"queueSeconds" | "processingSeconds" | "throttlingSeconds" | "linkSeconds", number>;
  type CurvePoint = Record<"limitMillicores" | "p95Ms" | "lowP95Ms" | "highP95Ms", number>;

  interface TunerModel {
    strategy: string;
    sloP95Ms: number;
    node: string;
    demandMillicores: number;
    limitMillicores: number;
    curve: CurvePoint[];
    samples: { limitMillicores: number; p95Ms: number }[];
  }

  type SavingsReport = { since: Timestamp; pipelines: Savings[]; total: Savings };
  type Usage = Record<"cpuReservedCoreSeconds" | "wanBytes" | "usd" | "onTimeSeconds", number>;

  interface Savings {
    pipeline: string;
    seconds: number;
    actual: Usage;
    baseline: Usage;
    advised?: Usage;
    cpuUsedCoreSeconds: number;
  }

  type DecisionPage = { decisions: Decision[]; nextPageToken: string };

  interface Decision {
    id: Uint64;
    time: Timestamp;
    pipeline: string;
    uid: string;
    trigger: string;
    reason: string;
    headline: string;
    outcome: `OUTCOME_${"UNSPECIFIED" | "NO_ACTION" | "ADVISED" | "IN_PROGRESS" | "DONE" | "FAILED"}`;
    traceId: string;
    limits: unknown[];
    migrations: { operator: string; pauseSeconds?: number; error: string }[];
    replicas?: unknown;
    shedding?: boolean;
    droppedState: string[];
    finding?: Finding;
    effect?: { kind: `EFFECT_KIND_${"UNSPECIFIED" | "PENDING" | "HELPED" | "NEUTRAL" | "WORSE" | "UNCLEAR"}` };
    approves: Uint64;
    approvedBy: Uint64;
    undoes: Uint64;
    undoneBy: Uint64;
    plannedWith: string[];
  }

  interface DecisionDetail {
    decision: Decision;
    explanation?: { headline: string; passages: { title: string; sentences: string[] }[]; comparison: ComparisonRow[] };
    spans: Span[];
    inputs?: unknown;
  }

  type ComparisonRow = Record<"name" | "before" | "predicted" | "measured", string>;

  interface Span {
    spanId: string;
    parentSpanId: string;
    service: string;
    name: string;
    startTime: Timestamp;
    durationSeconds: number;
    attributes: Record<string, string | undefined>;
    failed: boolean;
  }
}
