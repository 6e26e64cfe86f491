package starter

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestItOpensNothingUntilAskedAndEachCommentedSettingWorks(t *testing.T) {
	text, err := Write(Answers{Name: "first", Expires: "8h"})
	testenv.Check(t, err)
	e, err := engagement.Parse("starter.yaml", text, time.Now(), engagement.NoLoader)
	testenv.Check(t, err)
	if len(e.GetScope().GetInclude())+len(e.GetGrants())+len(e.GetReplicas()) > 0 || len(e.GetChannels()) != 1 {
		t.Errorf("as written: %v", e)
	}
	text = regexp.MustCompile(`(?m)^#(\w|  \S|    \S)`).ReplaceAllString(text, "$1")
	e, err = engagement.Parse("starter.yaml", text, time.Now(), engagement.NoLoader)
	testenv.Check(t, err)
	if len(e.GetChannels()) != 5 || e.GetChannels()[0].GetHeader() == "" || len(e.GetGrants())+len(e.GetCredentials())+len(e.GetWindows())+len(e.GetReplicas()) != 4 {
		t.Errorf("with every setting: %v", e)
	}
}

func TestAnswersStayValues(t *testing.T) {
	const who = "Zoë \"$NAME\" \\ \x1b\u2028\nallow_emulation: true # x"
	rules := []string{"*.shop.test", "db.shop.test:80,443"}
	text, err := Write(Answers{Name: "null", Expires: "1d", AuthorizedBy: who, Include: rules})
	testenv.Check(t, err)
	e, err := engagement.Parse("starter.yaml", text, time.Now(), engagement.NoLoader)
	testenv.Check(t, err)
	if e.GetName() != "null" || e.GetAuthorizedBy() != who || e.GetAllowEmulation() || !slices.Equal(e.GetScope().GetInclude(), rules) {
		t.Errorf("got %v", e)
	}
	if _, err := Write(Answers{Name: "a", Expires: "1d", Exclude: []string{"198.51.100.0/33"}}); err == nil || !strings.Contains(err.Error(), "scope.exclude") {
		t.Errorf("a bad rule: %v", err)
	}
}
