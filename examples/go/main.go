// This program reads a Weir analyzer: its status, its decisions page by page, the explanation of
// the newest, and the field details of an error. It changes nothing.
//
//	go generate && go run . -server 127.0.0.1:7700
package main

//go:generate buf generate

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"iter"
	"log"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	weirv1 "example.com/weir-example/gen/weir/v1"
)

func main() {
	server := flag.String("server", "127.0.0.1:7700", "the analyzer's HOST:PORT")
	tlsDir := flag.String("tls-dir", os.Getenv("WEIR_TLS_DIR"), "a directory with ca.pem, cert.pem and key.pem")
	pipeline := flag.String("pipeline", "", "list only this pipeline's decisions")
	pageSize := flag.Uint("page-size", 50, "how many decisions to fetch at a time")
	flag.Parse()

	log.SetFlags(0)
	request := &weirv1.ListDecisionsRequest{Pipeline: *pipeline, PageSize: uint32(*pageSize)}
	if err := run(*server, *tlsDir, request); err != nil {
		log.Fatal(err)
	}
}

func run(server, tlsDir string, request *weirv1.ListDecisionsRequest) error {
	connection, err := dial(server, tlsDir)
	if err != nil {
		return err
	}
	defer connection.Close()
	analyzer := weirv1.NewAnalyzerServiceClient(connection)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	if err := showStatus(ctx, analyzer); err != nil {
		return err
	}
	var newest uint64
	for decision, err := range decisions(ctx, analyzer, request) {
		if err != nil {
			return err
		}
		fmt.Printf("decision %d: %s\n", decision.GetId(), decision.GetHeadline())
		newest = max(newest, decision.GetId())
	}
	if newest != 0 {
		if err := explain(ctx, analyzer, newest); err != nil {
			return err
		}
	}
	return showFieldError(ctx, analyzer)
}

func showStatus(ctx context.Context, analyzer weirv1.AnalyzerServiceClient) error {
	fleet, err := analyzer.GetStatus(ctx, &weirv1.GetStatusRequest{})
	if err != nil {
		return err
	}
	for _, node := range fleet.GetNodes() {
		fmt.Printf("node %s: %s\n", node.GetName(), node.GetState())
	}
	for _, pipeline := range fleet.GetPipelines() {
		fmt.Printf("pipeline %s: %s", pipeline.GetDeployment().GetPipeline().GetName(), pipeline.GetState())
		// What was not measured is absent, and its getter would say 0.
		if figures := pipeline.GetFigures(); figures != nil && figures.P95Seconds != nil {
			fmt.Printf(", p95 %.1f ms", 1000*figures.GetP95Seconds())
		}
		fmt.Println()
	}
	return nil
}

// decisions yields them newest first, and fetches each page when it is needed.
func decisions(
	ctx context.Context, analyzer weirv1.AnalyzerServiceClient, request *weirv1.ListDecisionsRequest,
) iter.Seq2[*weirv1.Decision, error] {
	return func(yield func(*weirv1.Decision, error) bool) {
		for {
			page, err := analyzer.ListDecisions(ctx, request)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, decision := range page.GetDecisions() {
				if !yield(decision, nil) {
					return
				}
			}
			if request.PageToken = page.GetNextPageToken(); request.PageToken == "" {
				return
			}
		}
	}
}

func explain(ctx context.Context, analyzer weirv1.AnalyzerServiceClient, id uint64) error {
	found, err := analyzer.GetDecision(ctx, &weirv1.GetDecisionRequest{Id: id})
	if err != nil {
		return err
	}
	fmt.Printf("explanation of %d: %s\n", id, found.GetExplanation().GetHeadline())
	for _, passage := range found.GetExplanation().GetPassages() {
		fmt.Printf("  %s\n", passage.GetTitle())
		for _, sentence := range passage.GetSentences() {
			fmt.Printf("    %s\n", sentence)
		}
	}
	return nil
}

// showFieldError makes a mistake on purpose, to read the details of the refusal.
func showFieldError(ctx context.Context, analyzer weirv1.AnalyzerServiceClient) error {
	_, err := analyzer.ListDecisions(ctx, &weirv1.ListDecisionsRequest{PageToken: "made up"})
	if err == nil {
		return errors.New("a made-up page token was accepted")
	}
	refusal := status.Convert(err)
	if refusal.Code() != codes.InvalidArgument {
		return err
	}
	for _, detail := range refusal.Details() {
		if badRequest, ok := detail.(*errdetails.BadRequest); ok {
			for _, violation := range badRequest.GetFieldViolations() {
				fmt.Printf("refused: %s: %s\n", violation.GetField(), violation.GetDescription())
			}
		}
	}
	return nil
}
