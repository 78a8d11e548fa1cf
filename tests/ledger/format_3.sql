BEGIN TRANSACTION;
CREATE TABLE alerts (
    id TEXT PRIMARY KEY
);
CREATE TABLE balances (
    bucket TEXT  NOT NULL,
    lane TEXT NOT NULL,
    cost_nanousd BIGINT NOT NULL,
    estimated_nanousd BIGINT NOT NULL,
    tokens BIGINT NOT NULL,
    calls BIGINT NOT NULL,
    "unknown" BIGINT NOT NULL,
    refused BIGINT NOT NULL,
    held_nanousd BIGINT NOT NULL,
    held_tokens BIGINT NOT NULL,
    held_calls BIGINT NOT NULL,
    held_probes BIGINT NOT NULL,
    last_us BIGINT NOT NULL,
    PRIMARY KEY (bucket, lane)
) WITHOUT ROWID;
INSERT INTO "balances" VALUES('case:r3	c1	small','agent',100000000,0,110,1,0,0,0,0,0,0,1798617837077180);
INSERT INTO "balances" VALUES('day:2026-12-30','agent',100000000,0,110,1,0,0,0,0,0,0,1798617837077180);
INSERT INTO "balances" VALUES('hour:2026-12-30T08','agent',100000000,0,110,1,0,0,0,0,0,0,1798617837077180);
INSERT INTO "balances" VALUES('month:2026-12','agent',100000000,0,110,1,0,0,0,0,0,0,1798617837077180);
INSERT INTO "balances" VALUES('run:r3','agent',100000000,0,110,1,0,0,0,0,0,0,1798617837077180);
INSERT INTO "balances" VALUES('total','agent',100000000,0,110,1,0,0,0,0,0,0,1798617837077180);
INSERT INTO "balances" VALUES('week:2026-12-28','agent',100000000,0,110,1,0,0,0,0,0,0,1798617837077180);
CREATE TABLE batch_files (
    provider TEXT NOT NULL,
    file_id TEXT NOT NULL,
    note TEXT NOT NULL,
    noted_us BIGINT NOT NULL,
    PRIMARY KEY (provider, file_id)
);
CREATE TABLE budgets (
    process TEXT NOT NULL,
    name TEXT NOT NULL,
    started_us BIGINT NOT NULL,
    run TEXT NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (process, name)
);
INSERT INTO "budgets" VALUES('04faa7520f06a709','cli:all-total',1798617836990863,'r3','{"name":"cli:all-total","limits":{"usd":1000000000},"pauses":true,"new_cases_until":"auto","quiet_us":60000000,"run":"r3"}');
INSERT INTO "budgets" VALUES('04faa7520f06a709','cli:agent-per-minute',1798617836990864,'r3','{"name":"cli:agent-per-minute","limits":{"calls":600},"lanes":["agent"],"blocks":false,"quiet_us":60000000,"run":"r3","is_pace":true}');
CREATE TABLE calls (
    id TEXT  PRIMARY KEY,
    started_us BIGINT NOT NULL,
    lane TEXT NOT NULL,
    run TEXT,
    "case" TEXT,
    key_name TEXT,
    provider TEXT NOT NULL,
    api TEXT NOT NULL,
    request_model TEXT,
    model TEXT,
    billing TEXT NOT NULL,
    output_cap BIGINT,
    streamed BOOLEAN NOT NULL,
    background BOOLEAN NOT NULL,
    process TEXT NOT NULL,
    outcome TEXT NOT NULL,
    reason TEXT,
    budget TEXT,
    status INTEGER,
    delivered BOOLEAN,
    measured BOOLEAN NOT NULL,
    cost_basis TEXT,
    cost_nanousd BIGINT,
    price_source TEXT,
    estimated_nanousd BIGINT,
    estimated_tokens BIGINT,
    hold_nanousd BIGINT,
    hold_tokens BIGINT NOT NULL,
    probe BOOLEAN NOT NULL,
    queued_ms DOUBLE PRECISION NOT NULL,
    first_byte_ms DOUBLE PRECISION,
    duration_ms DOUBLE PRECISION,
    response_id TEXT,
    finish_reason TEXT,
    trace_id TEXT,
    parent_span_id TEXT,
    raw_usage TEXT,
    tags TEXT,
    input_tokens BIGINT,
    cache_read_tokens BIGINT,
    cache_write_tokens BIGINT,
    output_tokens BIGINT,
    reasoning_tokens BIGINT,
    reported_nanousd BIGINT,
    usage_details TEXT
, worst_nanousd BIGINT, worst_tokens BIGINT, arm TEXT NOT NULL DEFAULT '', attempt BIGINT NOT NULL DEFAULT 0);
INSERT INTO "calls" VALUES('0663d55943f8664a6f4eab0e9d3ecc',1798617837074534,'agent','r3','c1',NULL,'openai','chat','m','m','metered',100,0,0,'04faa7520f06a709','ok',NULL,NULL,200,1,1,'configured',100000000,'[[prices]]: m',NULL,NULL,100000000,378,0,0.097,2.61,2.646,'c-1','stop','eb49ee4863080bb28f508485f2301f4b',NULL,'{"prompt_tokens":10,"completion_tokens":100,"total_tokens":110}','{"arm":"small"}',10,NULL,NULL,100,NULL,NULL,NULL,NULL,NULL,'small',1798617837073634);
CREATE TABLE case_reports (
    run TEXT  NOT NULL,
    "case" TEXT  NOT NULL,
    arm TEXT  NOT NULL,
    ended TEXT,
    ended_us BIGINT NOT NULL,
    score DOUBLE PRECISION,
    scored_us BIGINT NOT NULL,
    alias TEXT,
    PRIMARY KEY (run, "case", arm)
) WITHOUT ROWID;
INSERT INTO "case_reports" VALUES('r3','c1','small','finished',1798617837086951,1.0,1798617837085530,NULL);
CREATE TABLE case_starts (
    run TEXT  NOT NULL,
    "case" TEXT  NOT NULL,
    arm TEXT  NOT NULL,
    started_us BIGINT NOT NULL,
    PRIMARY KEY (run, "case", arm)
) WITHOUT ROWID;
INSERT INTO "case_starts" VALUES('r3','c1','small',1798617837074534);
CREATE TABLE expected_cases (
    run TEXT PRIMARY KEY,
    cases BIGINT NOT NULL,
    at_us BIGINT NOT NULL
) WITHOUT ROWID;
CREATE TABLE halts (
    run TEXT NOT NULL,
    budget TEXT NOT NULL,
    bucket TEXT NOT NULL,
    unit TEXT NOT NULL,
    "limit" BIGINT NOT NULL,
    PRIMARY KEY (run, budget)
);
CREATE TABLE histories (
    name TEXT PRIMARY KEY,
    history TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "histories" VALUES('openai	m','{"most_output":100,"flat_rate":0.0,"weighted_rate":0.0,"longest_reply":0,"per_call":0,"reported":0,"overran":0,"misses":0}');
CREATE TABLE lanemeter_version (version INTEGER PRIMARY KEY);
INSERT INTO "lanemeter_version" VALUES(1);
INSERT INTO "lanemeter_version" VALUES(2);
INSERT INTO "lanemeter_version" VALUES(3);
CREATE TABLE ledger_id (
    only_row BIGINT PRIMARY KEY,
    id TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE named_scores (
    run TEXT  NOT NULL,
    "case" TEXT  NOT NULL,
    arm TEXT  NOT NULL,
    name TEXT  NOT NULL,
    score DOUBLE PRECISION NOT NULL,
    scored_us BIGINT NOT NULL,
    PRIMARY KEY (run, "case", arm, name)
) WITHOUT ROWID;
INSERT INTO "named_scores" VALUES('r3','c1','small','brevity',0.5,1798617837085530);
CREATE TABLE paces (
    name TEXT PRIMARY KEY,
    used_until_us BIGINT NOT NULL
) WITHOUT ROWID;
INSERT INTO "paces" VALUES('cli:agent-per-minute	600 calls',1798617837174534);
CREATE TABLE past_budgets (
    process TEXT NOT NULL,
    name TEXT NOT NULL,
    started_us BIGINT NOT NULL,
    run TEXT NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (process, name)
);
INSERT INTO "past_budgets" VALUES('04faa7520f06a709','cli:all-total',1798617836990863,'r3','{"name":"cli:all-total","limits":{"usd":1000000000},"pauses":true,"new_cases_until":"auto","quiet_us":60000000,"run":"r3"}');
INSERT INTO "past_budgets" VALUES('04faa7520f06a709','cli:agent-per-minute',1798617836990864,'r3','{"name":"cli:agent-per-minute","limits":{"calls":600},"lanes":["agent"],"blocks":false,"quiet_us":60000000,"run":"r3","is_pace":true}');
CREATE TABLE process_notes (
    process TEXT NOT NULL,
    kind TEXT NOT NULL,
    note TEXT NOT NULL,
    PRIMARY KEY (process, kind)
) WITHOUT ROWID;
CREATE TABLE processes (
    id TEXT PRIMARY KEY,
    seen_us BIGINT NOT NULL,
    waiting TEXT NOT NULL
);
CREATE TABLE run_checks (
    run TEXT PRIMARY KEY,
    against TEXT NOT NULL,
    fail_above TEXT,
    fail_score_below TEXT,
    may_stop_early INTEGER NOT NULL,
    state TEXT NOT NULL,
    shuffle TEXT
) WITHOUT ROWID;
CREATE TABLE run_counts (
    run TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    writer TEXT NOT NULL,
    "count" BIGINT NOT NULL,
    PRIMARY KEY (run, kind, name, writer)
) WITHOUT ROWID;
CREATE TABLE sign_outs (
    session TEXT PRIMARY KEY,
    expires_us BIGINT NOT NULL
);
CREATE TABLE top_ups (
    id TEXT PRIMARY KEY,
    added_us BIGINT NOT NULL,
    budget TEXT NOT NULL,
    bucket TEXT NOT NULL,
    unit TEXT NOT NULL,
    amount BIGINT NOT NULL,
    made_by TEXT
);
INSERT INTO "top_ups" VALUES('e69a56d5c1ede99383e1a9e1',1798617837163917,'cli:all-total	r3','total','usd',500000000,'key alice');
INSERT INTO "top_ups" VALUES('0f45555d85a4e42e9d8e2046',1798617837212282,'cli:all-total	r3','total','usd',-200000000,'user bob');
CREATE TABLE totals (
    lane TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    cost_nanousd BIGINT NOT NULL,
    estimated_nanousd BIGINT NOT NULL,
    undelivered_nanousd BIGINT NOT NULL,
    ok BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    refused BIGINT NOT NULL,
    interrupted BIGINT NOT NULL,
    unpriced BIGINT NOT NULL,
    unmeasured BIGINT NOT NULL,
    overruns BIGINT NOT NULL,
    uncached_input BIGINT NOT NULL,
    cache_read BIGINT NOT NULL,
    cache_write BIGINT NOT NULL,
    visible_output BIGINT NOT NULL,
    reasoning BIGINT NOT NULL,
    first_us BIGINT NOT NULL, stopped_early BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (lane, provider, model)
) WITHOUT ROWID;
INSERT INTO "totals" VALUES('agent','openai','m',100000000,0,0,1,0,0,0,0,0,0,10,0,0,100,0,1798617837074534,0);
CREATE INDEX calls_by_run ON calls (run, "case");
CREATE INDEX calls_pending ON calls (process) WHERE outcome = 'pending';
CREATE INDEX calls_to_fetch ON calls (response_id) WHERE background;
CREATE INDEX case_starts_by_time ON case_starts (run, started_us);
CREATE INDEX calls_unanswered ON calls (run, "case") WHERE outcome IN ('refused', 'failed', 'interrupted');
CREATE INDEX case_reports_by_score ON case_reports (run, arm, score);
CREATE INDEX case_reports_of_trials ON case_reports (run) WHERE COALESCE(alias, "case") LIKE '%#%';
COMMIT;
