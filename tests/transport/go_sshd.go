// A server on Go's x/crypto/ssh, the library behind many gateways. It listens on loopback, prints
// its port, and then one line for each login.
//
// Usage: go_sshd HOST_KEY [PUBLIC_KEY]. With no public key, it asks for none.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"

	"golang.org/x/crypto/ssh"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	config := &ssh.ServerConfig{NoClientAuth: len(os.Args) == 2}
	config.AddHostKey(must(ssh.ParsePrivateKey(must(os.ReadFile(os.Args[1])))))
	if !config.NoClientAuth {
		wanted := must(os.ReadFile(os.Args[2]))
		config.PublicKeyCallback = func(_ ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
			if bytes.HasPrefix(wanted, bytes.TrimSpace(ssh.MarshalAuthorizedKey(key))) {
				return nil, nil
			}
			return nil, errors.New("unknown key")
		}
	}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	for {
		go serve(must(listener.Accept()), config)
	}
}

func serve(connection net.Conn, config *ssh.ServerConfig) {
	_, channels, requests, err := ssh.NewServerConn(connection, config)
	if err != nil {
		fmt.Println("refused")
		return
	}
	fmt.Println("accepted")
	go ssh.DiscardRequests(requests)
	for offer := range channels {
		channel, requests, err := offer.Accept()
		if err != nil {
			return
		}
		for request := range requests {
			var asked struct{ Command string }
			isCommand := request.Type == "exec" && ssh.Unmarshal(request.Payload, &asked) == nil
			request.Reply(isCommand, nil)
			if isCommand {
				command := exec.Command("sh", "-c", asked.Command)
				command.Stdout = channel
				command.Run()
				channel.SendRequest("exit-status", false, make([]byte, 4))
				channel.Close()
			}
		}
	}
}
